// `Affine` of gpuscale/maps/affine.py.
#pragma once
#include "maps/pointwise.cuh"

template <class Value, bool INVERSE> struct Affine {
  enum { CENTER, CENTER_LOW, SCALE, SHRINK, SPAN, BIAS, ROWS };
  using Real = Value;
  using Wide = Affine<double, INVERSE>;
  static constexpr int BLOCKS = is_float<Real> ? 3 : 2;
  Real shrink, center, center_low, bias;
  Divisor<Real> scale, span;

  template <class Column> __device__ void start(Column column) {
    if constexpr (is_float<Real>) {
      shrink = 1;
      column.split(column.exact(CENTER), column.exact(CENTER_LOW), center, center_low);
      // Only float64 can do a scale that was shrunk.
      scale =
          Divisor<Real>(float(column.exact(SHRINK)) == 1 ? column(SCALE) : not_a_number<Real>());
    } else {
      // x - center must not overflow either.
      const double more = fabs(column(CENTER)) > 1e290 ? 0.25 : 1;
      shrink = column(SHRINK) * more;
      center = column(CENTER) * shrink;
      center_low = column(CENTER_LOW) * shrink;
      scale = Divisor<Real>(column(SCALE) * more);
    }
    start_range(column.narrowed(column.scalar(SPAN)), column.scalar(BIAS),
                column.scalar(SPAN) + column.scalar(BIAS));
  }

  __device__ Real operator()(Real x, Outcome&) const {
    if (INVERSE)
      return (fma(span.divide(x - bias), scale.value, center_low) + center) * (1 / shrink);
    return scale.divide((x * shrink - center) - center_low) * span.value + bias;
  }

 private:
  // Rounds the span down where its sum with the bias would overshoot the top of the range.
  __device__ void start_range(Real width, Real bottom, Real top) {
    if (width + bottom > top) width = top - bottom;
    if (width + bottom > top) width *= 1 - 0x1p-23f;
    span = Divisor<Real>(width);
    // In float32 a large bias would cancel where the output crosses zero.
    bias = !is_float<Real> || fabs(bottom) <= 2 ? bottom : not_a_number<Real>();
  }
};
