// The two reads of the block. A CUDA block owns a tile of columns, with their bins in shared
// memory, and a share of the rows. select/keys.cuh has the whole scheme.
#include "select/bins.cuh"

extern __shared__ __align__(16) unsigned char shared_bytes[];

template <class T, class Real, bool KEYED, int INTERVALS, int U>
__global__ void __launch_bounds__(1024)
    count_bins(const T* x, Layout layout, const double* centers, const Bits<Real>* splitters,
               i64 parts, u64* totals, u64* status) {
  const Walk<1> walk(layout, Walk<1>::Tiled{});
  const Ranked<Real> ranked(centers, walk.first_column, walk.active);
  const Bins<Real, KEYED, INTERVALS> bins(walk, splitters, parts, shared_bytes);
  auto tally = [&](int offset) { return &bins.table.template at<u32>(offset); };
  each_own_row(walk, INTERVALS * parts, [&](int bin) { *tally(bins.offset_of(bin)) = 0; });
  __syncthreads();

  Holder<T> largest = 0;
  u32 missing = 0;
  walk.each_batch<Holder<T>, U>(x, [&](const Holder<T>(&batch)[1][U], const Run<1>&) {
    Real values[U];
    int offsets[U];
#pragma unroll
    for (int u = 0; u < U; u++) {
      largest = fmax(largest, fabs(batch[0][u]));
      missing += batch[0][u] != batch[0][u];
      values[u] = ranked(convert<Real>(batch[0][u]));
    }
    bins.locate(values, offsets);
#pragma unroll
    for (int u = 0; u < U; u++) atomicAdd(tally(offsets[u]), 1u);
  });
  // NaN was counted in the first bin. Taking it out now is cheaper than a branch for each value.
  if (missing) atomicAdd(tally(bins.offset_of(0)), -missing);
  if (is_infinite(largest)) atomicMax(status + SAW_INFINITY, 1ull);
  __syncthreads();

  each_own_row(walk, INTERVALS * parts, [&](int bin) {
    if (const u32 count = *tally(bins.offset_of(bin)))
      atomicAdd(totals + walk.first_column * INTERVALS * parts + bin, u64(count));
  });
}

// Reads a word that other threads change with atomics.
template <class Word> __device__ inline Word peek(const Word* word) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile Word*>(word);
#else
  return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

template <class T, class Real, bool KEYED, int INTERVALS, int U>
__global__ void __launch_bounds__(1024)
    gather_bins(const T* x, Layout layout, const double* centers, const Bits<Real>* splitters,
                i64 parts, u32* cursors, Bits<Real>* gathered, i64 room) {
  using Key = Bits<Real>;
  // A bin's word in shared memory says what to do with its values: SKIP, or GATHER + the bin's
  // number.
  // A watched bin's word is the last key that this block sent to its extremes, so that a run of
  // ties costs one atomic, or at first NONE_YET. Every key is above NONE_YET, and every other word
  // below.
  constexpr Key SKIP = 0, GATHER = 1, NONE_YET = 1 << 20;
  const Walk<1> walk(layout, Walk<1>::Tiled{});
  const Ranked<Real> ranked(centers, walk.first_column, walk.active);
  const Bins<Real, KEYED, INTERVALS> bins(walk, splitters, parts, shared_bytes);
  auto action_at = [&](int offset) { return &bins.table.template at<Key>(offset); };
  cursors += walk.first_column * INTERVALS * parts;
  gathered += walk.first_column * room;
  each_own_row(walk, INTERVALS * parts, [&](int bin) {
    const u32 cursor = peek(cursors + bin);
    *action_at(bins.offset_of(bin)) = cursor == UNWANTED   ? SKIP
                                      : is_watched(cursor) ? NONE_YET
                                                           : GATHER + bin;
  });
  __syncthreads();

  walk.each_batch<Holder<T>, U>(x, [&](const Holder<T>(&batch)[1][U], const Run<1>&) {
    Real values[U];
    int offsets[U];
    Key actions[U];
#pragma unroll
    for (int u = 0; u < U; u++) values[u] = ranked(convert<Real>(batch[0][u]));
    bins.locate(values, offsets);
#pragma unroll
    for (int u = 0; u < U; u++) actions[u] = peek(action_at(offsets[u]));

    // All places are asked for before any is used, so that the round trips overlap.
    u32 places[U];
#pragma unroll
    for (int u = 0; u < U; u++) {
      places[u] = UNWANTED;
      if (actions[u] == SKIP || values[u] != values[u]) continue;
      if (actions[u] < NONE_YET) {
        places[u] = atomicAdd(cursors + u32(actions[u] - GATHER), 1u);
      } else if (const Key key = key_of(values[u]); key != actions[u]) {
        atomicExch(action_at(offsets[u]), key);
        Key* extremes = gathered + extremes_at(cursors[bins.bin_at(offsets[u])]);
        if (key < peek(extremes)) atomicMin(extremes, key);
        if (key > peek(extremes + 1)) atomicMax(extremes + 1, key);
      }
    }
#pragma unroll
    for (int u = 0; u < U; u++)
      if (places[u] != UNWANTED) gathered[places[u]] = key_of(values[u]);
  });
}
