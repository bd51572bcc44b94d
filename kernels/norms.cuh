// The norm of one row, safe from overflow and underflow.
#pragma once
#include "team.cuh"

enum Norm { L1, L2, MAX };

// A sum of |x| or of squares, kept relative to the largest |x| so that it stays in range.
template <class Real, Norm NORM> struct ScaledSum {
  static constexpr int MANTISSA = is_float<Real> ? 23 : 52;
  static constexpr int TOP_EXPONENT = is_float<Real> ? 254 : 2046;
  Bits<Real> largest = 0;  // as bits, |x| orders like an integer, with infinity and NaN on top
  // Kahan's summation, since a long row is added in many parts: `excess` is the sum's rounding
  // error.
  Real sum = 0, excess = 0;

  __device__ static Bits<Real> magnitude(Real x) { return bits_of(x) & ~SIGN_BIT<Real>; }
  __device__ static int exponent(Bits<Real> bits) {
    return min(int(bits >> MANTISSA), TOP_EXPONENT - 1);
  }
  __device__ static Real power_of_two(int biased) {
    return from_bits(Bits<Real>(max(biased, 0)) << MANTISSA);
  }

  __device__ Real scaled(Real x) const {
    return exact::product(x, power_of_two(TOP_EXPONENT - exponent(largest)));
  }

  // Restates the sum relative to a new largest value.
  __device__ void raise_to(Bits<Real> larger) {
    const Real ratio = power_of_two(TOP_EXPONENT / 2 + exponent(largest) - exponent(larger));
    sum *= NORM == L2 ? ratio * ratio : ratio;
    excess *= NORM == L2 ? ratio * ratio : ratio;
    largest = larger;
  }

  template <int N> __device__ void add(const Real (&values)[N]) {
    Bits<Real> larger = largest;
#pragma unroll
    for (Real x : values) larger = Most()(larger, magnitude(x));
    raise_to(larger);
    Real part = 0;
#pragma unroll
    for (Real x : values)
      part = NORM == L2 ? fma(scaled(x), scaled(x), part) : part + fabs(scaled(x));
    part -= excess;
    const Real total = sum + part;
    excess = (total - sum) - part;
    sum = total;
  }

  // The norm of the scaled values: 1 for a row of zeros, and NaN for one that is not finite.
  __device__ Divisor<Real> divisor(int* report) const {
    const bool finite = is_finite(from_bits(largest));
    if (!finite) raise_flags(report, BAD_INPUT);
    const Real norm = NORM == MAX ? scaled(from_bits(largest)) : NORM == L2 ? sqrt(sum) : sum;
    return Divisor<Real>(!finite ? not_a_number<Real>() : largest == 0 ? 1 : norm);
  }
};
