// `Power` of gpuscale/maps/power.py.
#pragma once
#include "logs.cuh"
#include "maps/pointwise.cuh"

template <class Value, bool INVERSE, int SIDES> struct Power {
  enum {
    OFFSET,
    OFFSET_LOW,
    AT_ZERO,
    LIMITS,
    ANCHOR,
    ANCHOR_LOW,
    RATE,
    GAIN,
    BIAS,
    HAS_LIMITS,
    ROWS
  };
  using Real = Value;
  using Wide = Power<double, INVERSE, SIDES>;
  static constexpr int BLOCKS = 2;
  LogAxis<Real> axes[SIDES];
  Real at_zero, rates[SIDES], gains[SIDES], biases[SIDES];
  // For the inverse in float64: each side's largest training |x|, and the rounding of z.
  Real farthest[SIDES], rounding;

  template <class Column> __device__ void start(Column column) {
    const double offset = column.exact(OFFSET), offset_low = column.exact(OFFSET_LOW);
    const double zero = column.exact(AT_ZERO);
    at_zero = INVERSE ? column.as_input(zero) : convert<Real>(zero);
    // Zero may be outside the domain, or its image may have been cut short of overflowing.
    const bool is_cut = !INVERSE && !is_float<Real> && fabs(zero) >= 1e299;
    if ((SIDES == 1 && offset <= 0) || is_cut) at_zero = not_a_number<Real>();
    rounding = column.input_rounding();
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      LogAxis<Real>& axis = axes[side];
      const double anchor = column.exact(ANCHOR, side), low = column.exact(ANCHOR_LOW, side);
      column.split(offset, offset_low, axis.offset, axis.offset_low);
      column.split(anchor, low, axis.anchor, axis.anchor_low);
      axis.base = Divisor<Real>(column.narrowed((anchor + offset) + (low + offset_low)));
      rates[side] = column(RATE, side);
      gains[side] = INVERSE ? 1 / column(GAIN, side) : column(GAIN, side);
      biases[side] = column(BIAS, side);
      farthest[side] = side ? -column.exact(LIMITS, 0) : column.exact(LIMITS, 1);
      if (column.exact(HAS_LIMITS, 1 - side) < 0.5) farthest[side] = not_a_number<Real>();
    }
  }

  __device__ Real operator()(Real x, Outcome& outcome) const {
    const bool negative = SIDES == 2 && x < (INVERSE ? at_zero : 0);
    const LogAxis<Real> axis = SIDES == 1 ? axes[0] : side_of(negative, axes[0], axes[SIDES - 1]);
    const Real rate = side_of(negative, rates[0], rates[SIDES - 1]);
    const Real gain = side_of(negative, gains[0], gains[SIDES - 1]);
    const Real bias = side_of(negative, biases[0], biases[SIDES - 1]);

    if (INVERSE) {
      const Real w = (x - bias) * gain, v = rate * w;
      const Real logs = quick_divide(log_ratio(1 + v, v, Divisor<Real>(1)), rate);
      const Real u = fabs(v) < Real(1e-17) ? w : logs;
      // Near the curve's asymptote the roundings of w are magnified.
      const bool steady = fma(fabs(bias), fabs(gain), fabs(w)) < 16 * (1 + v);
      outcome.expect(steady & (fabs(u) <= LARGEST_EXPONENT), x);
      if (is_float<Real> ? x == at_zero : fabs(x - at_zero) <= outcome.slack) return 0;

      Real a = axis.from_log(u);
      if constexpr (!is_float<Real>) {
        // With a positive rate the curve ends where a + offset is zero. With a negative one it
        // levels off, and only a training value that is known to lie there can come back.
        const Real near =
            (1 + fabs(rate * bias * gain)) * rounding + outcome.slack * fabs(rate * gain);
        const Real limit = side_of(negative, farthest[0], farthest[SIDES - 1]);
        if (1 + v <= 0 || (1 + v <= near && rate < 0 && a > limit)) {
          a = 1 + v < -near ? not_a_number<Real>()
              : rate < 0    ? limit
              : SIDES == 2  ? 0
                            : 0 - axis.offset;
          if (a != a) outcome.flags |= NO_PREIMAGE;
        }
      }
      if (SIDES == 2 && a < 0) a = 0;
      return negative ? -a : a;
    }

    if (SIDES == 1 && axis.shifted(x) <= 0) outcome.flags |= BAD_INPUT;
    const Real u = axis.to_log(SIDES == 2 ? fabs(x) : x), v = rate * u;
    const Real z = fma(gain, grown(u, rate), bias), term = z - bias;
    // The exponent magnifies the term's roundings, and so does a bias that cancels it. A
    // logarithm that is not finite makes the product NaN.
    const Real magnified = fma(u, Real(0), fabs(term)) * fmax(v, Real(1));
    outcome.expect(magnified < LARGEST_EXPONENT * fmax(fabs(z), Real(1)), x);
    // Zero must give the very bits that the inverse takes back to zero.
    return bits_of(x) << 1 == 0 && (is_float<Real> || at_zero == at_zero) ? at_zero : z;
  }
};
