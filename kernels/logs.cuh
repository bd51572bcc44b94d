// The logarithms and exponentials behind the log and power maps and the lambda search.
#pragma once
#include "numbers.cuh"

// log(shifted / base) to full relative accuracy, given also difference = shifted - base.
// In float32 a ratio out of range gives a result that is not finite.
__device__ inline float log_ratio(float shifted, float difference, const Divisor<float>& base) {
  float ratio = shifted * base.reciprocal;
  // Near 1 the hardware logarithm has only absolute accuracy, so there it is 2 atanh(s).
  float s = __fdividef(difference, shifted + base.value), square = s * s, series = 2.0f / 13;
#pragma unroll
  for (int k = 11; k > 0; k -= 2) series = fmaf(series, square, 2.0f / k);
  return ratio > 0.5f && ratio < 2.0f ? s * series : __logf(ratio);
}

__device__ inline double log_ratio(double shifted, double difference, const Divisor<double>& base) {
  if (!(shifted > 0)) return not_a_number<double>();
  double growth = fabs(difference) / fmin(shifted, base.value);
  return is_infinite(growth) ? log(shifted) - log(base.value) : copysign(log1p(growth), difference);
}

__device__ inline float quick_exp(float v) { return __expf(v); }
__device__ inline double quick_exp(double v) { return exp(v); }
__device__ inline float quick_divide(float a, float b) { return __fdividef(a, b); }
__device__ inline double quick_divide(double a, double b) { return a / b; }

template <class Real> __host__ __device__ constexpr Real inverse_factorial(int k) {
  double factorial = 1;
  for (int i = 2; i <= k; i++) factorial *= i;
  return 1 / factorial;
}

// The sum of v^j / (FIRST + j)! up to the term in LAST!.
template <int FIRST, int LAST, class Real> __device__ inline Real exp_series(Real v) {
  constexpr Real term = inverse_factorial<Real>(FIRST);
  if constexpr (FIRST == LAST) return term;
  else return fma(exp_series<FIRST + 1, LAST>(v), v, term);
}

// expm1(v) / v, which is 1 at 0.
__device__ inline float exprel(float v) {
  return fabsf(v) < 0.5f ? exp_series<1, 8>(v) : __fdividef(__expf(v) - 1, v);
}
__device__ inline double exprel(double v) { return v == 0 ? 1 : expm1(v) / v; }

// u = log((a + offset) / (anchor + offset)), and back. Offset and anchor have high and low parts.
template <class Real> struct LogAxis {
  Real offset, offset_low, anchor, anchor_low;
  Divisor<Real> base;

  __device__ Real shifted(Real a) const { return (a + offset) + offset_low; }
  __device__ Real to_log(Real a) const { return log_ratio(shifted(a), (a - anchor) - anchor_low, base); }
  __device__ Real from_log(Real u) const {
    // Each form keeps the digits that the other would cancel.
    if (u > Real(-0.7)) return fma(base.value, u * exprel(u), anchor_low) + anchor;
    return fma(base.value, quick_exp(u), -offset_low) - offset;
  }
};

// Takes both by value: a choice between two members would become an index, and put them in memory.
template <class Real> __device__ inline Real side_of(bool negative, Real positive_side, Real negative_side) {
  return negative ? negative_side : positive_side;
}

// Yeo-Johnson's axis on one side. Working out its base again is cheaper than holding two.
template <class Real> __device__ inline LogAxis<Real> side_of(bool negative, const LogAxis<Real>& a, const LogAxis<Real>& b) {
  const Real anchor = side_of(negative, a.anchor, b.anchor);
  return {1, Real(-0.0), anchor, side_of(negative, a.anchor_low, b.anchor_low), Divisor<Real>(anchor + 1)};
}
