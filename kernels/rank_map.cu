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
  Real* knots = reinterpret_cast<Real*>(shared_bytes);
  each_tile_entry(walk, levels, [&](u32 level, u32 slot) { knots[slot] = table[level * layout.features + walk.first_column]; });
  __syncthreads();

  const Formula formula{knots + threadIdx.x % u32(layout.tile), int(levels), int(layout.tile)};
  int flags = 0;
  walk.each_batch<Real, U>(x, [&](Real (&values)[1][U], const Run& run, i64 index) {
    formula.template map<In>(values[0], flags);
    Out* to = out + run.offset(index);
#pragma unroll
    for (int u = 0; u < U; u++)
      if (index + u * run.step < run.end) to[u * run.step * run.stride] = convert<Out>(values[0][u]);
  });
  raise_flags(report, flags);
}
