// Applies the quantile map to a contiguous block in one read and one write; `out` may be `x`.
//
// A CUDA block owns a tile of columns and copies their quantiles from the (levels, features)
// table to shared memory. Each thread keeps to one column.
#include "ranks.cuh"

extern __shared__ __align__(16) unsigned char shared_bytes[];

template <class Formula, class In, class Out, int U>
__global__ void __launch_bounds__(1024) rank_columns(const In* x, Out* out, int* report, Layout layout, const typename Formula::Real* table, i64 levels) {
  using Real = typename Formula::Real;
  const Walk<1> walk(layout, Walk<1>::Tiled{});
  const TableColumn<int> knots = own_column<Real>(walk, shared_bytes);
  each_own_row(walk, levels, [&](int level) { knots.at<Real>(knots.row(level)) = table[level * layout.features + walk.first_column]; });
  __syncthreads();

  const Formula formula{knots, int(levels)};
  int flags = 0;
  walk.each_batch<Real, U>(x, [&](Real (&values)[1][U], const Run<1>& run) {
    formula.template map<In>(values[0], flags);
    Out* to = out + run.offset;
#pragma unroll
    for (int u = 0; u < U; u++, to += run.jump)
      if (u < run.packs) *to = convert<Out>(values[0][u]);
  });
  raise_flags(report, flags);
}
