// Applies a formula to a contiguous block in one read and one write; `out` may be `x`.
//
// Each lane keeps its column's parameters in registers (see walk.cuh). Whole packs take the quick
// way. A pack at the edge of a run, or one with a value that raised a flag, is done value by value.
#include "formulas.cuh"
#include "walk.cuh"

template <class Formula, class In, class Out, int V, int U>
__global__ void __launch_bounds__(256) map_columns(const In* x, Out* out, int* report, Layout layout, const typename Formula::Real* table, const double* wide_table) {
  using Real = typename Formula::Real;
  const Walk<V> walk(layout);
  if (!walk.active) return;

  Formula lanes[V];
#pragma unroll
  for (int lane = 0; lane < V; lane++) lanes[lane].start({table, layout.features, walk.column(lane)});

  int flags = 0;
  walk.each_run([&](const Run& run, i64) {
    for (i64 index = run.first; index < run.end; index += U * run.step) {
      Pack<In, V> packs[U];
      u32 left = 0;
#pragma unroll
      for (int u = 0; u < U; u++) {
        const i64 at = index + u * run.step;
        if (run.holds(at, V)) packs[u] = load_pack<V>(x + run.offset(at));
        else left |= 1 << u;
      }
#pragma unroll
      for (int u = 0; u < U; u++) {
        if (left >> u & 1) continue;
        Pack<Out, V> result;
        int raised = 0;
#pragma unroll
        for (int lane = 0; lane < V; lane++) result.lane[lane] = convert<Out>(checked(lanes[lane], convert<Real>(packs[u].lane[lane]), raised));
        if (!is_float<Real>) flags |= raised;
        if (is_float<Real> && raised) left |= 1 << u;
        else store_pack(out + run.offset(index + u * run.step), result);
      }
      for (; left; left &= left - 1) {
        const i64 first = index + (__ffs(left) - 1) * run.step;
#pragma unroll 1
        for (i64 at = first; at < first + V && at < run.end; at++)
          if (at >= run.begin) out[run.offset(at)] = map_value<Formula, Out>(x[run.offset(at)], table, wide_table, layout.features, walk.column(at - first), flags);
      }
    }
  });
  raise_flags(report, flags);
}
