// Applies a formula to a contiguous block in one read and one write; `out` may be `x`.
//
// Each lane keeps its column's parameters in registers (see walk.cuh). Whole packs take the quick
// way. A pack at the edge of a run, or one with a doubted value, is done value by value.
#include "formulas.cuh"
#include "walk.cuh"

// Maps batches until one has packs left over, and returns those as bits, with `run` at that batch.
template <class Formula, int U, class In, class Out, int V>
__device__ inline u32 map_quickly(const In* x, Out* out, const Walk<V>& walk, Run<V>& run, const typename Formula::Real* table, int& flags) {
  using Real = typename Formula::Real;
  Formula lanes[V];
#pragma unroll
  for (int lane = 0; lane < V; lane++) lanes[lane].start({table, walk.layout.features, walk.column(lane)});

#pragma unroll 1
  for (; run.packs > 0; run.advance(U)) {
    u32 left = (1 << min(run.packs, U)) - 1, whole = left;
    if (V > 1) whole &= ~u32(run.head > 0) & ~(run.tail < V && run.packs <= U ? 1 << (run.packs - 1) : 0);

    Pack<In, V> packs[U] = {};
#pragma unroll
    for (int u = 0; u < U; u++)
      if (whole >> u & 1) packs[u] = load_pack<V>(x + run.offset + u * run.jump);
    run.template prefetch_next<U>(x);
#pragma unroll
    for (int u = 0; u < U; u++) {
      Pack<Out, V> result;
      Outcome outcome;
#pragma unroll
      for (int lane = 0; lane < V; lane++) result.lane[lane] = convert<Out>(checked(lanes[lane], convert<Real>(packs[u].lane[lane]), outcome));
      if (!(whole >> u & 1) || (is_float<Real> && outcome.doubted)) continue;
      if (!is_float<Real>) flags |= outcome.flags;
      store_pack(out + run.offset + u * run.jump, result);
      left &= ~(1 << u);
    }
    if (left) return left;
  }
  return 0;
}

template <class Formula, class In, class Out, int V, int U>
__global__ void __launch_bounds__(256, V > 4 ? 2 : Formula::BLOCKS) map_columns(const In* x, Out* out, int* report, Layout layout, const typename Formula::Real* table, const double* wide_table) {
  const Walk<V> walk(layout);
  int flags = 0;
  walk.each_run([&](Run<V> run, i64) {
    // The quick way loads its parameters again, so that the two ways can share registers.
    for (u32 left; run.packs > 0 && (left = map_quickly<Formula, U>(x, out, walk, run, table, flags)); run.advance(U)) {
#pragma unroll 1
      for (int i = 0; i < U * V; i++) {
        const int u = i / V, lane = i % V;
        const i64 at = run.offset + u * run.jump + lane;
        if (left >> u & 1 && run.holds(u, lane)) out[at] = map_value<Formula, Out>(x[at], table, wide_table, layout.features, walk.column(lane), flags);
      }
    }
  });
  raise_flags(report, flags);
}
