// Divides each row by its norm; `out` may be `x`.
//
// A team of threads shares a row, and a thread holds ITEMS packs of each of ROWS rows in
// registers. A row that fits in its team's registers is read once. A longer one is taken in
// chunks, and all but the last are read again, newest first, while the cache may still have them.
//
// Packs run along the features (WIDTH > 1) or, in column-major data, along the rows (TALL).
#include "norms.cuh"

// The block is segments of `rows` rows, and `blocks` CUDA blocks take each segment.
struct RowStrides {
  i64 segment, feature, row;
};
struct RowLayout {
  i64 rows, features, blocks;
  RowStrides in, out;
  i64 team, spacing;
};

template <class In, class Out, class Real, Norm NORM, int ROWS, int ITEMS, int WIDTH, bool TALL,
          int THREADS>
__global__ void __launch_bounds__(THREADS)
    unit_rows(const In* x, Out* out, int* report, RowLayout layout) {
  const Team<THREADS> team{u32(layout.team), u32(layout.spacing)};
  const u32 teams = THREADS >> team.size_bits();
  const u32 own_team =
      team.spacing == 1 ? threadIdx.x >> team.size_bits() : remainder_by(threadIdx.x, teams);
  const u32 segment = blockIdx.x < layout.blocks ? 0 : blockIdx.x / u32(layout.blocks);
  const i64 first_row =
      (blockIdx.x - segment * layout.blocks) * teams * ROWS + (TALL ? own_team * ROWS : own_team);
  const int rows_left = min(layout.rows - first_row, i64(ROWS * THREADS));
  const int features = layout.features, item_step = team.size * WIDTH, chunk = ITEMS * item_step;
  const int first_feature = team.member() * WIDTH;
  Real values[ROWS][ITEMS * WIDTH];

  // Calls visit(row, item, address) on each pack of the chunk at `start` that lies in the block.
  auto each_pack = [&](auto* data, const RowStrides& strides, int start, auto visit) {
    const i64 feature_stride = WIDTH > 1 ? 1 : strides.feature;
    data += segment * strides.segment + first_row * strides.row +
            (start + first_feature) * feature_stride;
#pragma unroll
    for (int r = 0; r < (TALL ? 1 : ROWS); r++) {
      const int features_left = r * int(teams) < rows_left ? features - start - first_feature : 0;
      auto* address = data;
#pragma unroll
      for (int item = 0; item < ITEMS; item++) {
        if (item * item_step < features_left) visit(r, item, address);
        address += item_step * feature_stride;
      }
      data += teams * strides.row;
    }
  };
  constexpr int V = TALL ? ROWS : WIDTH;
  auto held = [&](int r, int item, int lane) -> Real& {
    return TALL ? values[lane % ROWS][item] : values[r][item * WIDTH + lane];
  };
  auto load = [&](int start) {
    Pack<In, V> packs[TALL ? 1 : ROWS][ITEMS] = {};
    each_pack(x, layout.in, start,
              [&](int r, int item, const In* from) { packs[r][item] = load_pack<V>(from); });
#pragma unroll
    for (int r = 0; r < (TALL ? 1 : ROWS); r++)
#pragma unroll
      for (int item = 0; item < ITEMS; item++)
#pragma unroll
        for (int lane = 0; lane < V; lane++)
          held(r, item, lane) = convert<Real>(packs[r][item].lane[lane]);
  };

  ScaledSum<Real, NORM> sums[ROWS];
  int start = 0;
  for (;; start += chunk) {
    load(start);
#pragma unroll
    for (int r = 0; r < ROWS; r++) sums[r].add(values[r]);
    if (start + chunk >= features) break;
  }

  Bits<Real> largest[ROWS];
  Real totals[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) largest[r] = sums[r].largest;
  team.reduce_each(largest, Most());
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    sums[r].raise_to(largest[r]);
    totals[r] = sums[r].sum;
  }
  if (NORM != MAX) team.reduce_each(totals, Sum());

  Divisor<Real> norms[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    sums[r].sum = totals[r];
    norms[r] = sums[r].divisor(report);
  }

  while (true) {
    each_pack(out, layout.out, start, [&](int r, int item, Out* to) {
      Pack<Out, V> pack;
#pragma unroll
      for (int lane = 0; lane < V; lane++) {
        const int row = TALL ? lane : r;
        pack.lane[lane] = convert<Out>(norms[row].divide(sums[row].scaled(held(r, item, lane))));
      }
      store_pack(to, pack);
    });
    if (start == 0) break;
    start -= chunk;
    load(start);
  }
}
