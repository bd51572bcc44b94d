// Exact quantiles without a sort, in two reads of the block.
//
//   sort_sample  sorts a few rows of each column for splitters (or all of a short one: done)
//   count_bins   first read: counts each column into bins
//   plan_bins    finds the bin of each wanted rank, and gives that bin room for its values
//   gather_bins  second read: copies those bins' values; of a bin too full, only its extremes
//   pick_ranks   selects within each gathered bin; a full bin of one repeated value is settled too
//   narrow_bins  rarely: makes what is still open the next round's splitters
//   blend_ranks  interpolates between each level's two targets
//
// Every work array has one row per column. gpuscale/backends/cuda/selection.py runs the rounds.
#include "bins.cuh"
#include "team.cuh"

extern __shared__ __align__(16) unsigned char shared_bytes[];

enum Status { SAW_INFINITY, STILL_OPEN, LONG_TARGETS };

// A bin's cursor is UNWANTED, or where its next value goes in the column's row of `gathered`, or
// WATCHED | where its extremes are.
constexpr u32 UNWANTED = ~0u, WANTED = 0, WATCHED = 1u << 31;

// A target is the value of some rank among `size` gathered keys from `start`; size 0 means none.
// Of a watched bin only the first and last rank matter, so its size and rank are cut to 32 bits.
struct alignas(16) Target { u32 column, start, size, rank; };

// Reads a word that other threads change with atomics.
template <class Word> __device__ inline Word peek(const Word* word) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile Word*>(word);
#else
  return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

// One block a column. `size` is a power of two of keys in shared memory.
template <class T, class Real>
__global__ void __launch_bounds__(512) sort_sample(const T* x, Layout layout, const double* centers, i64 size, i64 intervals, Levels levels,
                                                   Bits<Real>* splitters, Bits<Real>* answers, i64* counts, u64* status) {
  using Key = Bits<Real>;
  Key* keys = reinterpret_cast<Key*>(shared_bytes);
  const i64 column = blockIdx.x, rows = layout.segments * layout.length;
  const Ranked<Real> ranked(centers, column, true);
  const bool whole = rows <= size;

  u32 present = 0;
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
    i64 row = i;
    if (!whole) {  // one row from each stretch, so that neither order nor a period misleads
      const u64 mixed = (i + 1) * 0x9e3779b97f4a7c15ull, first = i * rows / size;
      row = first + ((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ull >> 16) % ((i + 1) * rows / size - first);
    }
    Real value = not_a_number<Real>();
    if (row < rows) value = convert<Real>(x[column * layout.feature_stride + row / layout.length * layout.segment_stride + row % layout.length * layout.stride]);
    if (is_infinite(value)) atomicMax(status + SAW_INFINITY, 1ull);
    value = ranked(value);
    keys[i] = value == value ? key_of(value) : NO_KEY<Key>;
    present += value == value;
  }
  present = Team<1024>{blockDim.x, 1}.reduce(present, Sum());
  __syncthreads();

  for (u32 sorted = 2; sorted <= size; sorted *= 2) {  // bitonic
    for (u32 distance = sorted / 2; distance > 0; distance /= 2) {
      for (u32 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const u32 i = 2 * pair - (pair & (distance - 1));
        const Key a = keys[i], b = keys[i + distance];
        if ((a > b) == !(i & sorted)) keys[i] = b, keys[i + distance] = a;
      }
      __syncthreads();
    }
  }

  if (whole && threadIdx.x == 0) counts[column] = present;
  for (i64 target = threadIdx.x; target < 2 * levels.count; target += blockDim.x)
    answers[column * 2 * levels.count + target] = whole && present ? keys[levels.rank(target, present)] : NO_KEY<Key>;
  if (whole) return;
  for (u32 i = threadIdx.x; i <= intervals; i += blockDim.x)
    splitters[column * (intervals + 1) + i] = present ? keys[i * (present - 1) / intervals] : ZERO_KEY<Real>;
}

template <class T, class Real, bool KEYED, int INTERVALS, int U>
__global__ void __launch_bounds__(1024) count_bins(const T* x, Layout layout, const double* centers, const Bits<Real>* splitters, i64 parts,
                                                   u64* totals, u64* status) {
  const Walk<1> walk(layout, Walk<1>::Tiled{});
  const Ranked<Real> ranked(centers, walk.first_column, walk.active);
  const Bins<Real, KEYED, INTERVALS> bins(walk, splitters, parts, shared_bytes);
  auto tally = [&](int offset) { return &bins.table.template at<u32>(offset); };
  each_own_row(walk, INTERVALS * parts, [&](int bin) { *tally(bins.offset_of(bin)) = 0; });
  __syncthreads();

  Holder<T> largest = 0;
  u32 missing = 0;
  walk.each_batch<Holder<T>, U>(x, [&](const Holder<T> (&batch)[1][U], const Run<1>&) {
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
  if (missing) atomicAdd(tally(bins.offset_of(0)), -missing);  // cheaper than a branch round each NaN
  if (is_infinite(largest)) atomicMax(status + SAW_INFINITY, 1ull);
  __syncthreads();

  each_own_row(walk, INTERVALS * parts, [&](int bin) {
    if (const u32 count = *tally(bins.offset_of(bin))) atomicAdd(totals + walk.first_column * INTERVALS * parts + bin, u64(count));
  });
}

// Calls visit(bin, before, weight) on every bin, where `before` sums weight() over all earlier
// bins, and returns the sum over all. Each warp takes a stretch, 32 neighbouring bins at a time.
template <class Weight, class Visit> __device__ u64 scan_bins(i64 bins, Weight weight, Visit visit) {
  __shared__ u64 warp_totals[32];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int share = u32(bins) / warps, first = warp * share + lane;
  u64 own = 0;
  for (int bin = first; bin < first + share; bin += 32) own += weight(bin);
  own = Team<32, true>{32, 1}.reduce(own, Sum());
  if (lane == 0) warp_totals[warp] = own;
  __syncthreads();

  u64 before = 0, total = 0;
#pragma unroll 1
  for (u32 other = 0; other < warps; other++) {
    before += other < warp ? warp_totals[other] : 0;
    total += warp_totals[other];
  }
#pragma unroll 1
  for (int bin = first; bin < first + share; bin += 32) {
    const u64 alone = weight(bin);
    u64 through = alone;
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u64 earlier = __shfl_up_sync(~0u, through, distance);
      through += lane >= distance ? earlier : 0;
    }
    visit(bin, before + through - alone, alone);
    before += __shfl_sync(~0u, through, 31);
  }
  __syncthreads();
  return total;
}

// One block a column; `bins` is a multiple of the block size. `totals` become running totals.
// A column's row of `gathered` is `capacity` keys for values, then pairs of extremes.
template <class Key>
__global__ void __launch_bounds__(1024) plan_bins(u64* totals, i64 bins, i64 parts, Levels levels, const Key* answers, i64 fullest, i64 capacity, i64 room, i64 guess_ties,
                                                  u32* cursors, Key* gathered, Target* targets, i64* counts) {
  const i64 column = blockIdx.x, wanted = 2 * levels.count;
  totals += column * bins, cursors += column * bins, answers += column * wanted, targets += column * wanted;
  gathered += column * room;

  const i64 rows = scan_bins(bins, [&](i64 bin) { return totals[bin]; }, [&](i64 bin, u64 before, u64 size) {
    totals[bin] = before + size;
    cursors[bin] = UNWANTED;
  });
  if (threadIdx.x == 0) counts[column] = rows;
  auto below = [&](i64 bin) { return bin ? totals[bin - 1] : 0; };

  for (i64 target = threadIdx.x; target < wanted; target += blockDim.x) {
    targets[target] = {};
    if (rows == 0 || answers[target] != NO_KEY<Key>) continue;
    const u64 rank[1] = {u64(levels.rank(target, rows))};
    int offset[1];
    TableColumn<int>{(unsigned char*)totals, 0, 8}.find_last(bins, 1, rank, offset, [](u64 through, u64 rank) { return through <= rank; });
    const u32 bin = offset[0] / 8 + (totals[offset[0] / 8] <= rank[0]);
    const u64 size = totals[bin] - below(bin), within = rank[0] - below(bin), cut = Least()(size, u64(~0u));
    targets[target] = {u32(column), bin, u32(cut), u32(within + 1 == size ? cut - 1 : Least()(within, cut - 2))};
    atomicExch(cursors + bin, WANTED);
  }
  __syncthreads();

  // A splitter's own bin nearly always holds one value, so its extremes settle it. The first
  // splitter's also holds all that lies below.
  bool crowded = false;
  auto room_asked = [&](i64 bin) -> u64 {
    if (cursors[bin] == UNWANTED || ((bin & (parts - 1)) == 0 && bin > 0)) return 0;
    const u64 size = totals[bin] - below(bin);
    // Where room is short, the same is guessed of a full bin between two empty ones.
    if (crowded && size >= 16 && bin > 0 && bin + 1 < bins && totals[bin + 1] - below(bin - 1) == size) return 0;
    return size <= fullest ? size : 0;
  };
  if (guess_ties) {
    u64 asked = 0;
    for (i64 bin = threadIdx.x; bin < bins; bin += blockDim.x) asked += room_asked(bin);
    crowded = Team<1024>{blockDim.x, 1}.reduce(asked, Sum()) > capacity;
  }
  scan_bins(bins, room_asked, [&](i64 bin, u64 before, u64 size) {
    if (cursors[bin] != UNWANTED) cursors[bin] = size && before + size <= capacity ? u32(before) : WATCHED;
  });
  scan_bins(bins, [&](i64 bin) { return u64(cursors[bin] == WATCHED); }, [&](i64 bin, u64 before, u64 watched) {
    if (!watched) return;
    const u32 extremes = capacity + 2 * before;
    cursors[bin] = WATCHED | extremes;
    gathered[extremes] = NO_KEY<Key>;
    gathered[extremes + 1] = 0;
  });

  for (i64 target = threadIdx.x; target < wanted; target += blockDim.x)
    if (targets[target].size) targets[target].start = cursors[targets[target].start];
}

template <class T, class Real, bool KEYED, int INTERVALS, int U>
__global__ void __launch_bounds__(1024) gather_bins(const T* x, Layout layout, const double* centers, const Bits<Real>* splitters, i64 parts,
                                                    u32* cursors, Bits<Real>* gathered, i64 room) {
  using Key = Bits<Real>;
  // A bin's word in shared memory is SKIP, or GATHER + its number, or, if it is watched, the last
  // key reported, so that a tie is reported once a block. No key is as low as NONE_YET.
  constexpr Key SKIP = 0, GATHER = 1, NONE_YET = 1 << 20;
  const Walk<1> walk(layout, Walk<1>::Tiled{});
  const Ranked<Real> ranked(centers, walk.first_column, walk.active);
  const Bins<Real, KEYED, INTERVALS> bins(walk, splitters, parts, shared_bytes);
  auto order_at = [&](int offset) { return &bins.table.template at<Key>(offset); };
  cursors += walk.first_column * INTERVALS * parts;
  gathered += walk.first_column * room;
  each_own_row(walk, INTERVALS * parts, [&](int bin) {
    const u32 cursor = peek(cursors + bin);
    *order_at(bins.offset_of(bin)) = cursor == UNWANTED ? SKIP : cursor & WATCHED ? NONE_YET : GATHER + bin;
  });
  __syncthreads();

  walk.each_batch<Holder<T>, U>(x, [&](const Holder<T> (&batch)[1][U], const Run<1>&) {
    Real values[U];
    int offsets[U];
    Key orders[U];
#pragma unroll
    for (int u = 0; u < U; u++) values[u] = ranked(convert<Real>(batch[0][u]));
    bins.locate(values, offsets);
#pragma unroll
    for (int u = 0; u < U; u++) orders[u] = peek(order_at(offsets[u]));

    // All places are asked for before any is used, so that the round trips overlap.
    u32 places[U];
#pragma unroll
    for (int u = 0; u < U; u++) {
      places[u] = UNWANTED;
      if (orders[u] == SKIP || values[u] != values[u]) continue;
      if (orders[u] < NONE_YET) {
        places[u] = atomicAdd(cursors + u32(orders[u] - GATHER), 1u);
      } else if (const Key key = key_of(values[u]); key != orders[u]) {
        atomicExch(order_at(offsets[u]), key);
        Key* extremes = gathered + (cursors[bins.bin_at(offsets[u])] ^ WATCHED);
        if (key < peek(extremes)) atomicMin(extremes, key);
        if (key > peek(extremes + 1)) atomicMax(extremes + 1, key);
      }
    }
#pragma unroll
    for (int u = 0; u < U; u++)
      if (places[u] != UNWANTED) gathered[places[u]] = key_of(values[u]);
  });
}

// The key of some rank among unordered keys. Each step counts those up to a pivot and moves one
// bound onto the nearest key. Keys in a bin lie evenly, so an interpolated pivot takes few steps;
// every third is the midpoint, which bounds the worst case.
template <class Key, class Threads> __device__ Key pick(const Threads& team, const Key* keys, u32 size, u32 rank) {
  Key low = NO_KEY<Key>, high = 0;
  for (u32 i = team.member(); i < size; i += team.size) low = Least()(low, keys[i]), high = Most()(high, keys[i]);
  low = team.reduce(low, Least());
  high = team.reduce(high, Most());

  u32 under = 0, through = size;  // keys below `low`, and up to `high`
  for (int step = 1; low < high && rank > under && rank + 1 < through; step++) {
    const float share = step % 3 ? quick_divide(rank - under + 0.5f, float(through - under)) : 0.5f;
    const Key pivot = low + Least()(Key(float(high - low) * fminf(share, 0.999f)), high - low - 1);
    u32 count = 0;
    Key lower = 0, upper = NO_KEY<Key>;
#pragma unroll 4
    for (u32 i = team.member(); i < size; i += team.size) {
      const Key key = keys[i];
      if (key <= pivot) count++, lower = Most()(lower, key);
      else upper = Least()(upper, key);
    }
    count = team.reduce(count, Sum());
    if (rank < count) high = team.reduce(lower, Most()), through = count;
    else low = team.reduce(upper, Least()), under = count;
  }
  return rank == under ? low : high;
}

// A few lanes a target. Those with more than `longest` keys are listed for pick_long_ranks.
template <class Key>
__global__ void __launch_bounds__(256) pick_ranks(const Target* targets, i64 count, const Key* gathered, i64 room, i64 lanes, i64 longest, Key* answers, u32* long_targets, u64* status) {
  const Team<32, true> team{u32(lanes), 1};
  const i64 index = i64(blockIdx.x) * (blockDim.x >> team.size_bits()) + (threadIdx.x >> team.size_bits());
  if (index >= count) return;
  const Target target = targets[index];
  const bool leads = team.member() == 0;
  if (target.size == 0) return;
  gathered += target.column * room;
  if (target.start & WATCHED) {
    if (!leads) return;
    const Key* extremes = gathered + (target.start ^ WATCHED);
    if (extremes[0] == extremes[1] || target.rank == 0) answers[index] = extremes[0];
    else if (target.rank + 1 == target.size) answers[index] = extremes[1];
    else atomicMax(status + STILL_OPEN, 1ull);
  } else if (target.size > longest) {
    if (leads) long_targets[atomicAdd(status + LONG_TARGETS, 1ull)] = index;
  } else {
    const Key key = pick(team, gathered + target.start, target.size, target.rank);
    if (leads) answers[index] = key;
  }
}

template <class Key>
__global__ void __launch_bounds__(1024) pick_long_ranks(const Target* targets, const Key* gathered, i64 room, Key* answers, const u32* long_targets, const u64* status) {
  for (u64 i = blockIdx.x; i < status[LONG_TARGETS]; i += gridDim.x) {
    const Target target = targets[long_targets[i]];
    const Key key = pick(Team<1024>{blockDim.x, 1}, gathered + target.column * room + target.start, target.size, target.rank);
    if (threadIdx.x == 0) answers[long_targets[i]] = key;
  }
}

// One thread a column. The extremes of its open bins become pairs of splitters; if there are too
// many bins, neighbours share a pair. Extremes are stored in the order of their bins.
template <class Real>
__global__ void narrow_bins(const Target* targets, const Bits<Real>* answers, i64 features, i64 wanted, const Bits<Real>* gathered, i64 room, i64 intervals, Bits<Real>* splitters) {
  using Key = Bits<Real>;
  const i64 column = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= features) return;
  targets += column * wanted, answers += column * wanted, splitters += column * (intervals + 1);

  auto each_open_bin = [&](auto visit) {
    u32 last = 0;
    for (i64 target = 0; target < wanted; target++) {
      if (answers[target] != NO_KEY<Key> || targets[target].size == 0 || targets[target].start <= last) continue;
      last = targets[target].start;
      visit(gathered + column * room + (last ^ WATCHED));
    }
  };
  i64 open = 0, seen = 0, filled = 0;
  each_open_bin([&](const Key*) { open++; });
  const i64 group = (2 * open + intervals - 1) / intervals;
  each_open_bin([&](const Key* extremes) {
    if (seen++ % group == 0) splitters[filled] = extremes[0], filled += 2;
    splitters[filled - 1] = extremes[1];
  });
  for (const Key last = filled ? splitters[filled - 1] : ZERO_KEY<Real>; filled <= intervals; filled++) splitters[filled] = last;
}

// Gives the bits of `interpolate` in gpuscale/summaries.py. `out` is (levels, out_stride).
template <class Real>
__global__ void blend_ranks(const Bits<Real>* answers, const i64* counts, i64 features, Levels levels, double* out, i64 out_stride) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, column = thread % features, level = thread / features;
  if (level >= levels.count) return;
  double value = not_a_number<double>();
  if (counts[column]) {
    const Bits<Real>* pair = answers + 2 * (column * levels.count + level);
    const double lower = convert<double>(value_of<Real>(pair[0])), upper = convert<double>(value_of<Real>(pair[1]));
    const double fraction = levels.remainder(level, counts[column]) / levels.denominator, gap = upper - lower;
    if (fraction == 0) value = lower;
    else if (is_infinite(gap)) value = lower * (1 - fraction) + upper * fraction;
    else value = fraction < 0.5 ? lower + gap * fraction : upper - gap * (1 - fraction);
  }
  out[level * out_stride + column] = value + 0.0;
}
