// Exact order statistics of values that a team holds in registers.
//
// This is a radix selection, one bit of the key at a time from the top. A thread first transposes
// the bits of its up to 32 keys into planes: plane b has bit b of every key. Counting the
// candidates that have a bit clear is then one AND and one population count for all of them.
#pragma once
#include "select/keys.cuh"
#include "team.cuh"

// Transposes a 32 x 32 matrix of bits by swapping ever smaller blocks across the diagonal.
__device__ inline void transpose_bits(u32 (&rows)[32]) {
#pragma unroll
  for (int level = 0; level < 5; level++) {
    const int width = 16 >> level;
    const u32 low_blocks = ~0u / ((1u << width) + 1);  // 0x0000ffff, 0x00ff00ff, ... 0x55555555
#pragma unroll
    for (int row = 0; row < 32; row++) {
      if (row & width) continue;
      const u32 upper = rows[row], lower = rows[row + width];
      rows[row] = (upper & low_blocks) | (lower << width & ~low_blocks);
      rows[row + width] = (upper >> width & low_blocks) | (lower & ~low_blocks);
    }
  }
}

// The search for one rank.
template <class Real> struct RankSearch {
  u32 candidates;  // a bit for each of this thread's values whose key starts as `key` does
  u32 rank;        // among the whole team's candidates
  Bits<Real> key;  // the bits found so far

  __device__ u32 count_clear(u32 plane) const { return __popc(candidates & ~plane); }
  __device__ void take_bit(u32 plane, u32 team_clear) {
    const bool is_set = rank >= team_clear;
    candidates &= is_set ? plane : ~plane;
    rank -= is_set ? team_clear : 0;
    key = 2 * key + is_set;
  }
};

// The two values on either side of a quantile, and the way from one to the other.
template <class Real> struct Neighbours {
  Real lower, upper, fraction;
};

// Finds the quantiles that lie `quarters` / 4 of the way through the team's `count` values, which
// must be fewer than 2^16. This thread's are value_at(item), for each item whose bit is in `held`.
template <int ITEMS, class Real, int N, class Members, class ValueAt>
__device__ void find_quantiles(const Members& team, ValueAt value_at, u32 held, u32 count,
                               const u32 (&quarters)[N], Neighbours<Real> (&found)[N]) {
  constexpr int UNROLLED = 4;  // all 32 rounds would not fit the instruction cache
  RankSearch<Real> lower[N], upper[N];
#pragma unroll
  for (int q = 0; q < N; q++) {
    const u32 place = (count - 1) * quarters[q];
    lower[q] = {held, place / 4, 0};
    upper[q] = {held, (place + 3) / 4, 0};
    found[q].fraction = Real(place % 4 * 0.25f);
  }
#pragma unroll 1
  for (int word = sizeof(Real) / sizeof(u32) - 1; word >= 0; word--) {
    u32 planes[32] = {};
#pragma unroll
    for (int item = 0; item < ITEMS; item++) planes[item] = key_of(value_at(item)) >> 32 * word;
    transpose_bits(planes);
#pragma unroll 1
    for (int done = 0; done < 32; done += UNROLLED) {
#pragma unroll
      for (int bit = 31; bit > 31 - UNROLLED; bit--) {
        const u32 plane = planes[bit];
        u32 clear[N];  // both neighbours' counts, 16 bits each
#pragma unroll
        for (int q = 0; q < N; q++)
          clear[q] = lower[q].count_clear(plane) + (upper[q].count_clear(plane) << 16);
        team.reduce_each(clear, Sum());
#pragma unroll
        for (int q = 0; q < N; q++) {
          lower[q].take_bit(plane, clear[q] & 0xffff);
          upper[q].take_bit(plane, clear[q] >> 16);
        }
      }
      // Registers cannot be indexed by a variable, so the next planes move to the top.
#pragma unroll
      for (int bit = 31; bit >= UNROLLED; bit--) planes[bit] = planes[bit - UNROLLED];
    }
  }
#pragma unroll
  for (int q = 0; q < N; q++) {
    found[q].lower = value_of<Real>(lower[q].key);
    found[q].upper = value_of<Real>(upper[q].key);
  }
}
