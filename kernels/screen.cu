// Flags a block that a map would refuse, in one read and with no memory of its own.
#include "walk.cuh"

// `offsets`, if given, has two rows that must lift every value of their column above zero.
template <class T, int V, int U>
__global__ void __launch_bounds__(256, 4) screen(const T* x, Layout layout, const double* offsets, i64 refuses_nan, int* report) {
  using Real = Holder<T>;
  const Walk<V> walk(layout);
  Real least[V], largest = 0;
  bool refused = false;
#pragma unroll
  for (Real& value : least) value = not_a_number<Real>();

  walk.template each_batch<Real, U>(x, [&](const Real (&values)[V][U], const Run<V>& run) {
    bool missing = false;
#pragma unroll
    for (int lane = 0; lane < V; lane++)
#pragma unroll
      for (Real value : values[lane]) {
        least[lane] = exact::lesser(least[lane], value);
        largest = fmax(largest, fabs(value));
        missing |= value != value;
      }
    if (!refuses_nan || !missing) return;
#pragma unroll
    for (int lane = 0; lane < V; lane++)
#pragma unroll
      for (int u = 0; u < U; u++) refused |= values[lane][u] != values[lane][u] && run.holds(u, lane);
  });

  if (offsets) {
#pragma unroll
    for (int lane = 0; lane < V; lane++) {
      const Column<double> offset{offsets, layout.features, walk.column(lane)};
      refused |= (convert<double>(least[lane]) + offset[0]) + offset[1] <= 0;
    }
  }
  if (refused || is_infinite(largest)) raise_flags(report, BAD_INPUT);
}
