// The skeleton of every column statistic: one read of the block, split over the whole card.
//
// Each lane of each thread accumulates one column in registers and writes one partial result.
// `fold` then merges the partials in a fixed order, so the same input gives the same bits.
//
// An Accumulator has a Real to read values as, start(Column), add(values), and finish(), which
// gives a Partial: a struct of doubles with merge(). Its registers allow BLOCKS on a processor.
#pragma once
#include "walk.cuh"

template <class Accumulator, class T, int V, int U>
__global__ void __launch_bounds__(256, Accumulator::BLOCKS)
    summarise(const T* x, Layout layout, const typename Accumulator::Real* table,
              typename Accumulator::Partial* partials) {
  using Real = typename Accumulator::Real;
  const Walk<V> walk(layout);
  if (!walk.active) return;

  Accumulator lanes[V];
#pragma unroll
  for (int lane = 0; lane < V; lane++)
    lanes[lane].start(Column<Real>{table, layout.features, walk.column(lane)});

  walk.template each_batch<Real, U>(x, [&](const Real(&values)[V][U], const Run<V>&) {
#pragma unroll
    for (int lane = 0; lane < V; lane++) lanes[lane].add(values[lane]);
  });

  auto partial = lanes[0].finish();
#pragma unroll
  for (int lane = 1; lane < V; lane++) {
    if (walk.flat()) partials[walk.number * V + lane] = lanes[lane].finish();
    else partial.merge(lanes[lane].finish());
  }
  partials[walk.flat() ? walk.number * V : walk.number] = partial;
}

// Merges partials of shape (count / inner, features, inner) into (shares, features).
template <class Partial>
__global__ void __launch_bounds__(128)
    fold(const Partial* partials, i64 count, i64 features, i64 inner, i64 shares, Partial* merged) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= shares * features) return;
  const i64 column = thread % features;
  auto partial = [&](u32 i) {
    return partials[(i / u32(inner) * features + column) * inner + i % u32(inner)];
  };

  Partial total = partial(thread / features);
#pragma unroll 4
  for (i64 i = thread / features + shares; i < count; i += shares) total.merge(partial(i));
  merged[thread] = total;
}
