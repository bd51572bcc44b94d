// `Asinh` of gpuscale/maps/asinh.py.
#pragma once
#include "logs.cuh"
#include "maps/pointwise.cuh"

template <class Value, bool INVERSE> struct Asinh {
  enum { COFACTOR, ROWS };
  using Real = Value;
  using Wide = Asinh<double, INVERSE>;
  static constexpr int BLOCKS = 2;
  Divisor<Real> cofactor;

  template <class Column> __device__ void start(Column column) {
    cofactor = Divisor<Real>(column(COFACTOR));
  }

  __device__ Real operator()(Real x, Outcome& outcome) const {
    const Real size = fabs(x);
    if (INVERSE) {
      outcome.expect(size <= LARGEST_EXPONENT, x);
      if (!is_float<Real> && size > 700) {  // The product may be finite where sinh is not.
        const Real root = exp(size / 2);
        return copysign(root * (cofactor.value / 2) * root, x);
      }
      const Real growth = grown(size, Real(1));
      return copysign((growth + quick_divide(growth, growth + 1)) / 2 * cofactor.value, x);
    }
    // In float32 a square that overflows gives NaN, which puts the value in doubt.
    const Real t = cofactor.divide(size);
    if (!is_float<Real> && t > 1e150) return copysign(log(size) - log(cofactor.value / 2), x);
    const Real sum = fma(t, t, Real(1)),
               excess = t + quick_divide(t * t, fma(sum, rsqrt(sum), Real(1)));
    return copysign(log_ratio(1 + excess, excess, Divisor<Real>(1)), x);
  }
};
