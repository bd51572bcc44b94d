// Raises the flags that a map would, in one read and with no memory of its own.
//
// A pointwise map is monotonic, so each lane tries only the least and the greatest value that it
// has met. For other maps Formula is void, and only infinity, or also NaN, is looked for.
#include "maps/pointwise.cuh"
#include "walk.cuh"

template <class Formula, class In, class Out, int V, int U>
__global__ void __launch_bounds__(256, 4)
    screen(const In* x, Layout layout, Table table, i64 refuses_nan, int* report) {
  using Real = Holder<In>;
  const Walk<V> walk(layout);
  Real least[V], greatest[V];
  Outcome outcome;
#pragma unroll
  for (int lane = 0; lane < V; lane++) least[lane] = greatest[lane] = not_a_number<Real>();

  walk.template each_batch<Real, U>(x, [&](const Real(&values)[V][U], const Run<V>& run) {
    bool missing = false;
#pragma unroll
    for (int lane = 0; lane < V; lane++)
#pragma unroll
      for (Real value : values[lane]) {
        least[lane] = exact::lesser(least[lane], value);
        greatest[lane] = exact::greater(greatest[lane], value);
        missing |= value != value;
      }
    if (!refuses_nan || !missing) return;
    // What lies outside the run reads as NaN too.
#pragma unroll
    for (int lane = 0; lane < V; lane++)
#pragma unroll
      for (int u = 0; u < U; u++)
        if (values[lane][u] != values[lane][u] && run.holds(u, lane)) outcome.flags |= BAD_INPUT;
  });

#pragma unroll 1
  for (int i = 0; i < 2 * V; i++) {
    // Picked by comparing, since an index that varies would move the arrays to memory.
    Real end = not_a_number<Real>();
#pragma unroll
    for (int lane = 0; lane < V; lane++)
      if (i / 2 == lane) end = i % 2 ? greatest[lane] : least[lane];
    if (is_infinite(end)) outcome.flags |= BAD_INPUT;
    if constexpr (!same_type<Formula, void>)
      if (end == end)
        map_once<typename Formula::Wide, Out, In>(end, table, layout.features, walk.column(i / 2),
                                                  outcome);
  }
  raise_flags(report, outcome.flags);
}
