// How threads share the values of a block, so that each keeps to its own columns.
//
// A column is `segments` runs of `length` values. Its threads stand `across` the segments and
// `along` them, and each steps on by those counts. gpuscale/backends/cuda/layout.py orders the
// threads so that neighbours touch neighbouring memory. There are three ways to walk:
//
//   single values  any strides.
//   planar packs   runs are contiguous: a thread takes packs of V values of one column, counted
//                  from the cache line in which the run starts.
//   flat packs     the whole block is contiguous, with columns interleaved. It is walked as one
//                  run with a step that is a multiple of the row, so each lane of a pack stays on
//                  one column, and 3 or 127 columns coalesce as well as 128.
#pragma once
#include "numbers.cuh"

struct Layout {
  i64 features, feature_stride;
  i64 segments, segment_stride;
  i64 length, stride;
  i64 across, along;
  // Digits of a thread's number (a lane's, for flat packs): digit = number / divisor % count.
  i64 column_divisor, across_divisor, along_divisor;
  i64 threads;
  i64 flat;
  i64 tile;  // columns in a CUDA block, for walks that keep tables in shared memory
};

// A thread's share of one run: packs at first, first + step, ... of which [begin, end) counts.
struct Run {
  i64 base, stride, begin, end, first, step;
  __device__ i64 offset(i64 index) const { return base + index * stride; }
  __device__ bool holds(i64 index, i64 count = 1) const { return index >= begin && index + count <= end; }
};

template <int V> struct Walk {
  const Layout& layout;
  i64 number, first_column, first_segment, position;
  bool active;

  // Threads of the whole grid, over all columns.
  __device__ explicit Walk(const Layout& layout_) : layout(layout_) {
    number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    active = number < layout.threads;
    first_column = number / layout.column_divisor % layout.features;
    stand(number);
  }

  // The block's threads over one tile of columns, thread t on the tile's column t % tile. Blocks
  // that follow each other take neighbouring tiles of the same rows, and so share cache lines.
  struct Tiled {};
  __device__ Walk(const Layout& layout_, Tiled) : layout(layout_) {
    u32 tile = layout.tile, tiles = (layout.features + tile - 1) / tile, depth = blockDim.x / tile;
    first_column = i64(blockIdx.x % tiles) * tile + threadIdx.x % tile;
    number = i64(blockIdx.x / tiles) * depth + threadIdx.x / tile;
    active = first_column < layout.features && threadIdx.x < depth * tile && number < layout.across * layout.along;
    stand(number);
  }

  __device__ bool flat() const { return V > 1 && layout.flat; }

  __device__ i64 column(int lane) const {
    return flat() ? (number * V + lane) / layout.column_divisor % layout.features : first_column;
  }

  template <class Visit> __device__ void each_run(Visit visit) const {
    if (!active) return;
    for (i64 segment = first_segment; segment < (flat() ? 1 : layout.segments); segment += layout.across) {
      i64 start = first_column * layout.feature_stride + segment * layout.segment_stride;
      Run run;
      if (V == 1) run = {start, layout.stride, 0, layout.length, position, layout.along};
      else if (flat()) run = {0, 1, 0, layout.features * layout.segments * layout.length, number * V, layout.threads * V};
      else run = {0, 1, start, start + layout.length, (start & -i64(8 * V)) + position * V, layout.along * V};
      visit(run, segment);
    }
  }

  // Calls visit(values, run, index) on batches of U packs, all loaded before any is used. What lies outside
  // the run reads as NaN, which every statistic skips.
  template <class Real, int U, class T, class Visit> __device__ void each_batch(const T* x, Visit visit) const {
    each_run([&](const Run& run, i64) {
      for (i64 index = run.first; index < run.end; index += U * run.step) {
        Real values[V][U];
        load_batch(x, run, index, values);
        visit(values, run, index);
      }
    });
  }

 private:
  __device__ void stand(i64 member) {
    first_segment = flat() ? 0 : member / layout.across_divisor % layout.across;
    position = member / layout.along_divisor % layout.along;
  }

  template <class T, class Real, int U>
  __device__ static void load_batch(const T* x, const Run& run, i64 index, Real (&values)[V][U]) {
    const T* from = x + run.offset(index);
    const i64 jump = run.step * run.stride;
    if (run.holds(index, (U - 1) * run.step + V)) {
      Pack<T, V> packs[U];
#pragma unroll
      for (int u = 0; u < U; u++) packs[u] = load_pack<V>(from + u * jump);
#pragma unroll
      for (int u = 0; u < U; u++)
#pragma unroll
        for (int lane = 0; lane < V; lane++) values[lane][u] = convert<Real>(packs[u].lane[lane]);
    } else {
#pragma unroll
      for (int u = 0; u < U; u++)
#pragma unroll
        for (int lane = 0; lane < V; lane++)
          values[lane][u] = run.holds(index + u * run.step + lane) ? convert<Real>(from[u * jump + lane]) : not_a_number<Real>();
    }
  }
};

// Calls visit(row, slot) for `rows` entries of each column of the block's tile. In shared
// memory such a table is [row][tile], so that the lanes of a warp read different banks.
template <class Visit> __device__ void each_tile_entry(const Walk<1>& walk, int rows, Visit visit) {
  u32 tile = walk.layout.tile, depth = blockDim.x / tile;
  if (walk.first_column >= walk.layout.features || threadIdx.x >= depth * tile) return;
  for (u32 row = threadIdx.x / tile; row < rows; row += depth) visit(row, row * tile + threadIdx.x % tile);
}

// For U values at once, the offset of the last of `count` ascending entries, `stride` apart, that
// precedes(entry, value); 0 if none does. The searches interleave, which hides their latency.
template <int U, class Entry, class Offset, class Precedes>
__device__ inline void find_last(const Entry* entries, int count, Offset stride, const Entry (&values)[U], Offset (&found)[U], Precedes precedes) {
#pragma unroll
  for (int u = 0; u < U; u++) found[u] = 0;
#pragma unroll 1
  for (; count > 1; count -= count / 2) {
    const Offset jump = count / 2 * stride;
#pragma unroll
    for (int u = 0; u < U; u++) found[u] += precedes(entries[found[u] + jump], values[u]) ? jump : 0;
  }
}
