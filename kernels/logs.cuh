// The logarithms and exponentials behind the log and power maps and the lambda search.
#pragma once
#include "numbers.cuh"

// Float32 rounds an exponent of this size to about a third of the tolerance.
constexpr float LARGEST_EXPONENT = 12;

__device__ inline float quick_exp(float v) { return __expf(v); }
__device__ inline double quick_exp(double v) { return exp(v); }

// log((1 + s) / (1 - s)) / s, up to the term in s^(LAST - 1).
template <int LAST, class Real> __device__ inline Real atanh_series(Real square) {
  Real series = Real(2) / LAST;
#pragma unroll
  for (int k = LAST - 2; k > 0; k -= 2) series = fma(series, square, Real(2) / k);
  return series;
}

// log(shifted / base) to full relative accuracy, given also difference = shifted - base.
// In float32 a ratio out of range gives a result that is not finite.
__device__ inline float log_ratio(float shifted, float difference, const Divisor<float>& base) {
  // Near 1 the hardware logarithm has only absolute accuracy, so there it is 2 atanh(s).
  const float far = __logf(shifted * base.reciprocal),
              s = difference * quick_reciprocal(shifted + base.value);
  return fabsf(far) < 0.55f ? s * atanh_series<11>(s * s) : far;
}

// The same series at a third of the cost of a division and the library's log1p.
__device__ inline double log_ratio(double shifted, double difference, const Divisor<double>& base) {
  const double ratio = shifted * base.reciprocal;
  if (!(ratio > 1e-300 && ratio < 1e300))
    return shifted > 0 ? log(shifted) - log(base.value) : not_a_number<double>();
  // ratio = 2^exponent * (1 + excess), with 1 + excess between the roots of 1/2 and 2. The
  // constant is the bits of the first.
  const int exponent = i64(bits_of(ratio) - 0x3fe6a09e667f3bcdull) >> 52;
  const double excess = exponent ? from_bits(bits_of(ratio) - (u64(exponent) << 52)) - 1
                                 : difference * base.reciprocal;
  const double sum = 2 + excess, rough = quick_reciprocal(float(sum)), error = fma(-sum, rough, 1);
  const double s = excess * fma(rough, fma(error, error, error), rough);
  return fma(exponent, 0.6931471805599453, s * atanh_series<19>(s * s));
}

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

// expm1(rate u) / rate, which is u at a rate of 0. Written so that it does not fall as u rises.
__device__ inline float grown(float u, float rate) {
  const float v = rate * u;
  return fabsf(v) < 0.35f ? fmaf(u * v, exp_series<2, 6>(v), u)
                          : Divisor<float>(rate).divide(__expf(v) - 1);
}
__device__ inline double grown(double u, double rate) {
  return fabs(rate * u) < 1e-17 ? u : expm1(rate * u) / rate;
}

// u = log((a + offset) / (anchor + offset)), and back. Offset and anchor have high and low parts.
template <class Real> struct LogAxis {
  Real offset, offset_low, anchor, anchor_low;
  Divisor<Real> base;

  __device__ Real shifted(Real a) const { return (a + offset) + offset_low; }
  __device__ Real to_log(Real a) const {
    return log_ratio(shifted(a), (a - anchor) - anchor_low, base);
  }
  __device__ Real from_log(Real u) const {
    // Each form keeps the digits that the other would cancel.
    if (!is_float<Real> && fabs(u) > 700) return (exp(u + log(base.value)) - offset_low) - offset;
    if (u > Real(-0.7)) return fma(base.value, grown(u, Real(1)), anchor_low) + anchor;
    return fma(base.value, quick_exp(u), -offset_low) - offset;
  }
};

// Takes both by value: a choice between two members would become an index, and put them in memory.
template <class Real>
__device__ inline Real side_of(bool negative, Real positive_side, Real negative_side) {
  return negative ? negative_side : positive_side;
}

// Yeo-Johnson's axis on one side. Working out its base again is cheaper than holding two.
template <class Real>
__device__ inline LogAxis<Real> side_of(bool negative, const LogAxis<Real>& a,
                                        const LogAxis<Real>& b) {
  const Real anchor = side_of(negative, a.anchor, b.anchor);
  return {1, Real(-0.0), anchor, side_of(negative, a.anchor_low, b.anchor_low),
          Divisor<Real>(anchor + 1)};
}
