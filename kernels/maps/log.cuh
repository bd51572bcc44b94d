// `Log` of gpuscale/maps/log.py.
#pragma once
#include "logs.cuh"
#include "maps/pointwise.cuh"

template <class Value, bool INVERSE> struct Log {
  enum { OFFSET, OFFSET_LOW, GAIN, ROWS };
  using Real = Value;
  using Wide = Log<double, INVERSE>;
  static constexpr int BLOCKS = 2;
  LogAxis<Real> axis;
  Divisor<Real> gain;
  // The inverse takes a logarithm within `zero_width` of the offset's back to zero.
  Real log_offset, zero_width;

  template <class Column> __device__ void start(Column column) {
    const double offset = column.exact(OFFSET), low = column.exact(OFFSET_LOW);
    // The anchor is 1 - offset, with what that subtraction rounds away.
    const double anchor = 1 - offset, one = anchor + offset;
    const double lost = (-offset - (anchor - one)) + (1 - one);
    column.split(offset, low, axis.offset, axis.offset_low);
    column.split(anchor, lost - low, axis.anchor, axis.anchor_low);
    axis.base = Divisor<Real>(1);
    // A large gain would magnify float32's error beyond the tolerance.
    const Real factor = column.narrowed(column.scalar(GAIN));
    const bool usable = !is_float<Real> || (fabs(factor) <= 4 && axis.offset == axis.offset);
    gain = Divisor<Real>(usable ? factor : not_a_number<Real>());
    if (INVERSE) {
      const Real rounding = column.input_rounding();
      log_offset = log(axis.offset);
      zero_width = (fmin(rounding, Real(0x1p-20)) - log_offset * rounding) / 2;
      if (!(axis.offset > 0 && axis.offset < 1)) zero_width = -1;
    }
  }

  __device__ Real operator()(Real x, Outcome& outcome) const {
    if (INVERSE) {
      const Real u = gain.divide(x);
      outcome.expect(fabs(u) <= LARGEST_EXPONENT, x);
      return fabs(u - log_offset) <= zero_width ? Real(0) : axis.from_log(u);
    }
    if (axis.shifted(x) <= 0) outcome.flags |= BAD_INPUT;
    return gain.value * axis.to_log(x);
  }
};
