// The moments of one lane's float32 values, to about 46 bits and with no float64 in the loop.
//
// Most cards run float64 at 1/32 to 1/64 of their float32 rate, where a few such instructions a
// value take longer than reading it. Three things let float32 do instead:
//
//   scale  Values are multiplied by a power of two that brings them near 1, so squares neither
//          overflow nor underflow, and subnormals are not flushed.
//   pivot  The sums are of deviations from the lane's first value, so an offset cancels nothing.
//          A deviation below half the pivot is exact (Sterbenz's lemma). Once a value lies further
//          off, the offset is small beside the spread, and the pivot moves to zero for good.
//   pairs  Each sum is a float32 and its rounding errors, which are found exactly.
//
// The worst case is a constant column with one outlier, which sends the pivot to zero. The error
// then grows with the square of the lane's length, so statistics.py keeps lanes short.
#pragma once
#include "numbers.cuh"

// The number high + low.
struct FloatPair {
  float high, low;

  // Knuth's two-sum.
  __device__ void add(float x) {
    const float total = high + x;
    const float added = total - high;
    low += (high - (total - added)) + (x - added);
    high = total;
  }
  // The same for x * x, which the fused multiply-adds see unrounded. `high` may not be negative.
  __device__ void add_square(float x) {
    const float total = fmaf(x, x, high);
    const float added = total - high;
    low += (high - (total - added)) + fmaf(x, x, -added);
    high = total;
  }
  __device__ void add_product(float a, float b) {
    const float rounded = a * b;
    add(rounded);
    low += fmaf(a, b, -rounded);
  }
  // Moves what it can from `low` to `high`, before `low` grows enough to lose digits of its own.
  __device__ void carry() {
    const float total = high + low;
    low -= total - high;
    high = total;
  }
  __device__ FloatPair times(float power_of_two) const {
    return {high * power_of_two, low * power_of_two};
  }
  __device__ double value() const { return double(high) + double(low); }
};

struct FloatMoments {
  u32 count = 0;
  // The pivot and the sums are in scaled units. At the start, every value is out of reach.
  float scale = 0, pivot = 1;
  FloatPair sum = {0, 0}, squares = {0, 0};

  template <int U> __device__ void add(const float (&values)[U]) {
    float deviations[U];
    deviate(values, deviations);
    bool ordinary = true;
#pragma unroll
    for (float deviation : deviations) ordinary &= fabsf(deviation) < reach();
    if (!ordinary) adapt_to(values, deviations);

    count += U;
#pragma unroll
    for (int u = 0; u < U; u++) {
      sum.add(deviations[u]);
      squares.add_square(deviations[u]);
      if (u % VALUES_PER_CARRY == 0) {
        sum.carry();
        squares.carry();
      }
    }
  }

  __device__ float unit() const { return inverse(scale); }

 private:
  static constexpr int MANTISSA_BITS = 23, EXPONENT_BIAS = 127;
  static constexpr int VALUES_PER_CARRY = 4;
  // 2^32 squares of this size add up to far less than the largest float32.
  static constexpr float REACH_FROM_ZERO = 0x1p30f;

  // Of a power of two from 2^-126 to 2^126.
  __device__ static float inverse(float power) {
    return from_bits((2u * EXPONENT_BIAS << MANTISSA_BITS) - bits_of(power));
  }
  // A power of two that brings x to between 1 and 4, or a subnormal to at least 2^-23.
  __device__ static float scale_for(float x) {
    const u32 exponent = (bits_of(x) >> MANTISSA_BITS) % 256;
    return inverse(from_bits(min(max(exponent, 1u), 2u * EXPONENT_BIAS - 1) << MANTISSA_BITS));
  }

  // A deviation this large calls for another scale or pivot.
  __device__ float reach() const { return pivot == 0 ? REACH_FROM_ZERO : fabsf(pivot) / 2; }

  template <int U> __device__ void deviate(const float (&values)[U], float (&deviations)[U]) const {
#pragma unroll
    for (int u = 0; u < U; u++) deviations[u] = exact::multiply_add(values[u], scale, -pivot);
  }

  template <int U> __device__ bool any_out_of_reach(const float (&deviations)[U]) const {
    bool found = false;
#pragma unroll
    for (float deviation : deviations) found |= fabsf(deviation) >= reach();
    return found;
  }

  // Brings every deviation within reach, and takes NaN out of the sums and the count.
  template <int U> __device__ void adapt_to(const float (&values)[U], float (&deviations)[U]) {
    if (any_out_of_reach(deviations)) {
      if (count == 0) pivot_on_one_of(values);
      deviate(values, deviations);
      if (any_out_of_reach(deviations)) {
        pivot_on_zero();
        scale_down_for(values);
        deviate(values, deviations);
      }
    }
#pragma unroll
    for (int u = 0; u < U; u++) {
      if (values[u] != values[u]) {
        deviations[u] = 0;
        count--;
      }
    }
  }

  template <int U> __device__ void pivot_on_one_of(const float (&values)[U]) {
    float chosen = 0;
#pragma unroll
    for (float x : values) chosen = is_finite(x) ? x : chosen;
    scale = scale_for(chosen);
    pivot = exact::product(chosen, scale);
  }

  // The sum of (d + p)^2 is the sum of d^2, plus p times (2 sum + count p).
  __device__ void pivot_on_zero() {
    FloatPair offsets = {0, 0};
    offsets.add_product(float(count), pivot);
    squares.add_product(pivot, 2 * sum.high);
    squares.add_product(pivot, offsets.high);
    squares.low += pivot * (2 * sum.low + offsets.low);
    sum.add_product(float(count), pivot);
    pivot = 0;
  }

  // What underflows here is far below the last digit of the value that set the new scale.
  template <int U> __device__ void scale_down_for(const float (&values)[U]) {
    const float old_unit = unit();
#pragma unroll
    for (float x : values) scale = x == x ? fminf(scale, scale_for(x)) : scale;
    const float ratio = scale * old_unit;
    sum = sum.times(ratio);
    squares = squares.times(ratio).times(ratio);
  }
};
