// Applies a formula to a contiguous block in one read and one write; `out` may be `x`.
//
// Each lane keeps its column's parameters in registers (see walk.cuh). Whole packs take the quick
// way. A pack at the edge of a run, or one with a value that raised a flag, is done value by value.
#include "formulas.cuh"
#include "walk.cuh"

// Out of line, so that its float64 registers are not held through the quick way.
template <class Formula, class In, class Out>
__device__ __noinline__ int map_alone(const In* x, Out* out, const typename Formula::Real* table, const double* wide_table, i64 features, u32 column) {
  int flags = 0;
  *out = map_value<Formula, Out>(*x, table, wide_table, features, column, flags);
  return flags;
}

template <class Formula, class In, class Out, int V, int U>
__global__ void __launch_bounds__(256, Formula::BLOCKS) map_columns(const In* x, Out* out, int* report, Layout layout, const typename Formula::Real* table, const double* wide_table) {
  using Real = typename Formula::Real;
  const Walk<V> walk(layout);
  if (!walk.active) return;

  Formula lanes[V];
#pragma unroll
  for (int lane = 0; lane < V; lane++) lanes[lane].start({table, layout.features, walk.column(lane)});

  int flags = 0;
  walk.each_run([&](Run<V> run, i64) {
#pragma unroll 1
    for (; run.packs > 0; run.advance(U)) {
      // Bit u is set while pack u is still to do.
      u32 left = (1 << min(run.packs, U)) - 1, whole = left;
      if (V > 1) whole &= ~u32(run.head > 0) & ~(run.tail < V && run.packs <= U ? 1 << (run.packs - 1) : 0);

      Pack<In, V> packs[U];
#pragma unroll
      for (int u = 0; u < U; u++)
        if (whole >> u & 1) packs[u] = load_pack<V>(x + run.offset + u * run.jump);
#pragma unroll
      for (int u = 0; u < U; u++) {
        if (!(whole >> u & 1)) continue;
        Pack<Out, V> result;
        int raised = 0;
#pragma unroll
        for (int lane = 0; lane < V; lane++) result.lane[lane] = convert<Out>(checked(lanes[lane], convert<Real>(packs[u].lane[lane]), raised));
        if (!is_float<Real>) flags |= raised;
        else if (raised) continue;
        store_pack(out + run.offset + u * run.jump, result);
        left &= ~(1 << u);
      }

      for (; left; left &= left - 1) {
        const int u = __ffs(left) - 1;
        const i64 at = run.offset + u * run.jump;
#pragma unroll 1
        for (int lane = 0; lane < V; lane++)
          if (run.holds(u, lane)) flags |= map_alone<Formula>(x + at + lane, out + at + lane, table, wide_table, layout.features, walk.column(lane));
      }
    }
  });
  raise_flags(report, flags);
}
