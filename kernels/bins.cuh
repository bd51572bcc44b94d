// What the selection kernels share: keys that order values, and bins that group them.
#pragma once
#include "walk.cuh"

// Keys order as their values do, with one key for both zeros. They come from the raw bits, so
// subnormals keep theirs. No value has any of the few lowest and highest keys.
template <class Real> constexpr Bits<Real> ZERO_KEY = Bits<Real>(1) << (8 * sizeof(Real) - 1);
template <class Key> constexpr Key NO_KEY = ~Key(0);

template <class Real> __device__ inline Bits<Real> key_of(Real x) {
  const Bits<Real> bits = bits_of(x);
  return bits & ZERO_KEY<Real> ? -bits : bits | ZERO_KEY<Real>;
}
template <class Real> __device__ inline Real value_of(Bits<Real> key) {
  return from_bits(key & ZERO_KEY<Real> ? key ^ ZERO_KEY<Real> : -key);
}

// What is ranked: x itself, or in float64 its distance from a centre.
template <class Real> struct Ranked {
  bool centred;
  Real center;
  __device__ Ranked(const double* centers, i64 column, bool active) : centred(!is_float<Real> && centers), center(centred && active ? centers[column] : 0) {}
  __device__ Real operator()(Real x) const { return centred ? fabs(x - center) : x; }
};

// Quantile levels, as in gpuscale/summaries.py. Each has two targets: the values on either side.
struct Levels {
  const double* numerators;
  double denominator;
  i64 count;

  __device__ double remainder(i64 level, i64 rows) const { return fmod(numerators[level] * (rows - 1), denominator); }
  __device__ i64 rank(i64 target, i64 rows) const {
    const double beyond = remainder(target / 2, rows);
    const i64 lower = rint((numerators[target / 2] * (rows - 1) - beyond) / denominator);
    return lower + (target % 2 && beyond != 0 && lower + 1 < rows);
  }
};

// A column is cut at ascending splitters. Each interval has `parts` bins: the first for values
// equal to its splitter, which catches heavy ties, and the rest evenly spaced.
//
// The first round spaces them by value, which follows ordinary data best. Later rounds space them
// by key (KEYED), which narrows any interval by a fixed number of bits. The answer relies only on
// a larger value never getting an earlier bin.
template <class Real, bool KEYED> struct Bins {
  using Place = Either<KEYED, Bits<Real>, Real>;
  const Place* splitters;
  const Real* densities;
  int intervals, parts, tile;

  // `keys` has intervals + 1 entries a column: the splitters, then where the last interval ends.
  // Takes table_bytes() of shared memory. The caller adds the barrier.
  __device__ Bins(const Walk<1>& walk, const Bits<Real>* keys, int intervals_, int parts_, unsigned char* memory)
      : intervals(intervals_), parts(parts_), tile(walk.layout.tile) {
    Place* places = reinterpret_cast<Place*>(memory);
    Real* scales = reinterpret_cast<Real*>(places + intervals * tile);
    each_tile_entry(walk, intervals, [&](u32 interval, u32 slot) {
      const Bits<Real>* bounds = keys + walk.first_column * (intervals + 1) + interval;
      places[slot] = place_of(value_of<Real>(bounds[0]));
      const Real density = (parts - 1) / Real(place_of(value_of<Real>(bounds[1])) - places[slot]);
      scales[slot] = is_finite(density) ? density : 0;
    });
    splitters = places + threadIdx.x % u32(tile);
    densities = scales + threadIdx.x % u32(tile);
  }

  __device__ int table_bytes() const { return 2 * intervals * tile * sizeof(Real); }

  __device__ static Place place_of(Real x) {
    if constexpr (KEYED) return key_of(x);
    else return x;
  }

  // Each value's bin, times the tile: its row in a [bin][tile] table.
  template <int U> __device__ void locate(const Real (&values)[U], int (&rows)[U]) const {
    Place places[U];
#pragma unroll
    for (int u = 0; u < U; u++) places[u] = place_of(values[u]);
    find_last(splitters, intervals, tile, places, rows, [](Place splitter, Place x) { return splitter <= x; });
#pragma unroll
    for (int u = 0; u < U; u++) {
      const Place splitter = splitters[rows[u]];
      const int part = fminf(fma(Real(places[u] - splitter), densities[rows[u]], Real(1)), parts - 1);
      rows[u] = rows[u] * parts + (places[u] > splitter ? part * tile : 0);
    }
  }
};
