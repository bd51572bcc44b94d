// The skeleton of every column statistic: one read of the block, split over the whole card.
//
// Each lane of each thread accumulates one column in registers and writes one partial result.
// `fold` then merges the partials in a fixed order, so the same input gives the same bits.
//
// An Accumulator has a Real to read values as, start(Column), add(values), and finish(), which
// gives a Partial: a struct of doubles with merge() and publish(), which writes them for the host.
// BLOCKS says how many CUDA blocks its registers should leave room for on a processor.
#pragma once
#include "team.cuh"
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

// Merges partials of shape (count / inner, features, inner) into (shares, features), with a team
// of up to 32 threads on each. Once one share is left, it is published as (doubles, features).
template <class Partial>
__global__ void __launch_bounds__(128) fold(const Partial* partials, i64 count, i64 features,
                                            i64 inner, i64 shares, i64 team_size, Partial* merged) {
  const WarpTeam team{u32(team_size), 1};
  const i64 index = (i64(blockIdx.x) * blockDim.x + threadIdx.x) >> team.size_bits();
  if (index >= shares * features) return;
  const i64 column = index % features;
  auto partial = [&](u32 i) {
    return partials[(i / u32(inner) * features + column) * inner + i % u32(inner)];
  };

  const i64 first = index / features * team.size + team.member();
  const i64 step = shares * team.size;
  Partial total = partial(first);
#pragma unroll 4
  for (i64 i = first + step; i < count; i += step) total.merge(partial(i));
  total = team.reduce(total, [](Partial own, const Partial& other) {
    own.merge(other);
    return own;
  });

  if (team.member() > 0) return;
  if (shares > 1) merged[index] = total;
  else total.publish(reinterpret_cast<double*>(merged) + column, features);
}
