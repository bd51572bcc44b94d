// What all pointwise maps share: reading parameters, bounding the output, and the two precisions.
//
// A map's header defines a struct, a formula, with:
//
//   Real, Wide     its precision, and the same formula in float64
//   ROWS           how many rows of the table it reads; the rows of the bounds follow them
//   BLOCKS         how many CUDA blocks a processor has registers for, beside its parameters
//   start(column)  loads one column's parameters
//   operator()     maps one value
//
// In float32 a formula only says when it doubts its result, as it does for all bad input. Wide
// then has the last word, and sets the flags.
#pragma once
#include "maps/table.cuh"

struct Outcome {
  bool doubted = false;
  int flags = 0;
  // How far undoing a soft clip may have moved the input of an inverse.
  double slack = 0;

  // NaN is kept, so it is never in doubt.
  template <class Real> __device__ void expect(bool sound, Real x) { doubted |= !sound & (x == x); }
};

// One column of a table, for arithmetic in Real on input of type In.
template <class Real, class In> struct Parameters {
  const Table& table;
  i64 features, column;

  __device__ double scalar(int row) const { return *table.rows[row]; }
  __device__ double exact(int row, int side = 0) const {
    return table.rows[row][side * features + column];
  }

  // Float32 cannot work with a parameter near the ends of its range. Such a one becomes NaN, which
  // puts every result in doubt.
  __device__ static Real narrowed(double value) {
    if constexpr (!is_float<Real>) return value;
    const float size = fabsf(float(value));
    const bool is_zero = bits_of(value) << 1 == 0;
    return (size >= 1e-25f && size <= 1e30f) || is_zero ? Real(value) : not_a_number<Real>();
  }
  __device__ Real operator()(int row, int side = 0) const { return narrowed(exact(row, side)); }

  // value + rest as two numbers, to subtract one after the other.
  __device__ static void split(double value, double rest, Real& high, Real& low) {
    high = narrowed(value);
    low = is_float<Real> ? (value - double(high)) + rest : rest;
  }

  __device__ static Real as_input(double value) { return convert<Real>(rounded_as<In>(value)); }

  // How far off a map's output of type In may be, relatively: a few of its roundings.
  __device__ static double input_rounding() {
    if constexpr (is_half<In>) return rounded_as<In>(1 + 0x1p-9) == 1 ? 0x1p-7 : 0x1p-10;
    return is_float<In> ? 0x1p-20 : 0x1p-49;
  }
};

enum Bound { FREE, CLIP, SOFT_CLIP };

// A formula with its output bounded, or, for an inverse, with the soft clip of its input undone.
template <class Formula, bool INVERSE, Bound BOUND> struct Bounded {
  using Real = typename Formula::Real;
  using Wide = Bounded<typename Formula::Wide, INVERSE, BOUND>;
  static constexpr int BLOCKS = Formula::BLOCKS;
  Formula formula;
  Real lowest, highest, rounding;

  template <class Column> __device__ void start(Column column) {
    formula.start(column);
    if (BOUND == CLIP) lowest = convert<Real>(column.scalar(Formula::ROWS));
    if (BOUND == CLIP) highest = convert<Real>(column.scalar(Formula::ROWS + 1));
    if (BOUND == SOFT_CLIP) highest = column.narrowed(column.scalar(Formula::ROWS));
    rounding = column.input_rounding();
  }

  template <class Out> __device__ Out map(Real x, Outcome& outcome) const {
    if (is_infinite(x)) outcome.flags |= BAD_INPUT;
    Real z = formula(INVERSE && BOUND == SOFT_CLIP ? unclipped(x, outcome) : x, outcome);
    // Half types overflow from just above this. Float16 does so first, and stands for both.
    outcome.expect(is_half<Out> ? fabs(z) <= 65504 : is_finite(z), x);
    if (BOUND == CLIP) z = z < lowest ? lowest : z > highest ? highest : z;
    if (BOUND == SOFT_CLIP && !INVERSE) {
      z = softly_clipped(z);
      outcome.expect(z == z, x);
    }
    const Out result = convert<Out>(z);
    if (overflowed(result)) outcome.flags |= OVERFLOWED;
    return result;
  }

 private:
  __device__ Real softly_clipped(Real z) const {
    const Real share = quick_divide(z, highest);
    if (fabs(share) > (is_float<Real> ? 1e3f : 1e9f)) return copysign(highest, z);
    return z * rsqrt(fma(share, share, Real(1)));
  }

  __device__ Real unclipped(Real y, Outcome& outcome) const {
    if (fabs(y) >= highest) {
      outcome.flags |= NO_PREIMAGE;
      return not_a_number<Real>();
    }
    const Real room = ((highest - y) / highest) * ((highest + y) / highest), z = y / sqrt(room);
    // The slope alone would give |z| * rounding / room, which near the bound exceeds z itself.
    outcome.slack = fabs(z) * rounding / (room + 2 * rounding);
    return z;
  }
};

// One value in a formula's own precision.
template <class Formula, class Out, class In, class Value>
__device__ inline Out map_once(Value x, const Table& table, i64 features, i64 column,
                               Outcome& outcome) {
  using Real = typename Formula::Real;
  Formula formula;
  formula.start(Parameters<Real, In>{table, features, column});
  return formula.template map<Out>(convert<Real>(x), outcome);
}

// One value from start to finish: in the formula's own precision, or else in float64.
template <class Formula, class Out, class In>
__device__ inline Out map_value(In x, const Table& table, i64 features, i64 column, int& flags) {
  if constexpr (is_float<typename Formula::Real>) {
    Outcome outcome;
    const Out z = map_once<Formula, Out, In>(x, table, features, column, outcome);
    if (!outcome.doubted) return z;
  }
  Outcome outcome;
  const Out z = map_once<typename Formula::Wide, Out, In>(x, table, features, column, outcome);
  flags |= outcome.flags;
  return z;
}
