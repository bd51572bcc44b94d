// The affine, log and power maps of one value. gpuscale/maps.py defines them and their tables.
//
// A formula is built from its column of the table and then called on values. In float32 it only
// says when it doubts its result, as it does for all bad input; Wide, the same formula in float64,
// then has the last word and sets the flags. Its parameters leave registers for BLOCKS a processor.
#pragma once
#include "logs.cuh"

struct Outcome {
  bool doubted = false;
  int flags = 0;

  // NaN is kept, so it is never in doubt.
  template <class Real> __device__ void expect(bool sound, Real x) { doubted |= !sound & (x == x); }
};

// The table is followed by span, bias, lowest and highest.
template <class Value, bool INVERSE, bool CLIPS> struct Affine {
  using Real = Value;
  using Wide = Affine<double, INVERSE, CLIPS>;
  static constexpr int BLOCKS = is_float<Real> ? 3 : 2;
  Real shrink, center, center_low, bias, lowest, highest;
  Divisor<Real> scale, span;

  __device__ void start(Column<Real> column) {
    shrink = is_float<Real> ? 1 : column[0];
    center = column[1];
    center_low = column[2];
    scale = Divisor<Real>(column[3]);
    const Real* range = column.table + 4 * column.features;
    span = Divisor<Real>(range[0]);
    bias = range[1];
    lowest = range[2];
    highest = range[3];
  }

  __device__ Real operator()(Real x, Outcome& outcome) const {
    Real z;
    if (INVERSE) z = (fma(span.divide(x - bias), scale.value, center_low) + center) * (1 / shrink);
    else z = scale.divide((x * shrink - center) - center_low) * span.value + bias;
    outcome.expect(is_finite(z), x);
    return !CLIPS ? z : z < lowest ? lowest : z > highest ? highest : z;
  }
};

// Float32 rounds an exponent of this size to about a third of the tolerance.
constexpr float LARGEST_EXPONENT = 12;

template <class Value, bool INVERSE> struct Log {
  using Real = Value;
  using Wide = Log<double, INVERSE>;
  static constexpr int BLOCKS = 2;
  LogAxis<Real> axis;
  Divisor<Real> gain;

  __device__ void start(Column<Real> column) {
    axis = {column[0], column[1], column[2], column[3], Divisor<Real>(1)};
    gain = Divisor<Real>(column[4]);
  }

  __device__ Real operator()(Real x, Outcome& outcome) const {
    if (INVERSE) {
      const Real u = gain.divide(x);
      outcome.expect(fabs(u) <= LARGEST_EXPONENT, x);
      return axis.from_log(u);
    }
    if (axis.shifted(x) <= 0) outcome.flags |= BAD_INPUT;
    const Real u = axis.to_log(x);
    outcome.expect(is_finite(u), x);
    return gain.value * u;
  }
};

// The inverse takes a value within 2^-EDGE_BITS of the domain's edge as on it.
template <class Value, bool INVERSE, int SIDES, int EDGE_BITS> struct Power {
  using Real = Value;
  using Wide = Power<double, INVERSE, SIDES, EDGE_BITS>;
  static constexpr int BLOCKS = 2;
  LogAxis<Real> axes[SIDES];
  Real at_zero, rates[SIDES], gains[SIDES], biases[SIDES];

  __device__ void start(Column<Real> column) {
    at_zero = column[2];
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      const int row = 3 + 6 * side;
      axes[side] = {column[0], column[1], column[row], column[row + 1], Divisor<Real>(column[row + 2])};
      rates[side] = column[row + 3];
      gains[side] = INVERSE ? 1 / column[row + 4] : column[row + 4];
      biases[side] = column[row + 5];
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
      if (!is_float<Real> && 1 + v <= 0) {
        const Real slack = (1 + fabs(rate * bias * gain)) / (1ull << EDGE_BITS);
        if (rate > 0 && 1 + v >= -slack) return SIDES == 2 ? 0 : 0 - axis.offset;
        outcome.flags |= NO_PREIMAGE;
      }
      const Real u = fabs(v) < Real(1e-17) ? w : quick_divide(log_ratio(1 + v, v, Divisor<Real>(1)), rate);
      // Near the curve's asymptote the roundings of w are magnified.
      outcome.expect((fma(fabs(bias), fabs(gain), fabs(w)) < 16 * (1 + v)) & (fabs(u) <= LARGEST_EXPONENT), x);
      const Real a = axis.from_log(u);
      return negative ? -a : a;
    }

    if (SIDES == 1 && axis.shifted(x) <= 0) outcome.flags |= BAD_INPUT;
    const Real u = axis.to_log(SIDES == 2 ? fabs(x) : x), v = rate * u;
    const Real z = fma(gain, grown(u, rate), bias), term = z - bias;
    // The exponent magnifies the term's roundings, and so does a bias that cancels it. A
    // logarithm that is not finite makes the product NaN.
    outcome.expect(fma(u, Real(0), fabs(term)) * fmax(v, Real(1)) < LARGEST_EXPONENT * fmax(fabs(z), Real(1)), x);
    return z;
  }
};

template <class Formula> __device__ inline typename Formula::Real checked(const Formula& formula, typename Formula::Real x, Outcome& outcome) {
  if (is_infinite(x)) outcome.flags |= BAD_INPUT;
  return formula(x, outcome);
}

// One value from start to finish: in the formula's own precision, or else in float64.
template <class Formula, class Out, class In>
__device__ inline Out map_value(In x, const typename Formula::Real* table, const double* wide_table, i64 features, i64 column, int& flags) {
  using Real = typename Formula::Real;
  if constexpr (is_float<Real>) {
    Formula formula;
    formula.start({table, features, column});
    Outcome outcome;
    const Real z = formula(convert<Real>(x), outcome);
    if (!outcome.doubted) return convert<Out>(z);
  }
  typename Formula::Wide formula;
  formula.start({wide_table, features, column});
  Outcome outcome;
  const double z = checked(formula, convert<double>(x), outcome);
  flags |= outcome.flags;
  return convert<Out>(z);
}
