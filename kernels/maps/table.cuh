// A map's table: one pointer for each row of `Map.table()` in gpuscale/maps/, in the same order.
// Every number is a float64. A row is one number, or (features), or (sides, features).
#pragma once
#include "numbers.cuh"

struct Table {
  const double* rows[12];
};

// The feature of value number `i`, in a walk that moves to the next feature every `step` values.
__device__ inline i64 feature_at(i64 i, i64 step, i64 features) {
  const bool is_short = (i | step | features) >> 32 == 0;  // 32-bit division is far cheaper.
  return is_short ? u32(i) / u32(step) % u32(features) : i / step % features;
}

// A number as an array of type In would hold it. Integer input rounds nothing.
template <class In> __device__ inline double rounded_as(double value) {
  using Stored = Either<is_half<In> || is_float<In>, In, double>;
  return convert<double>(convert<Stored>(value));
}

// Whether a result is infinite in the output's type.
template <class Out> __device__ inline bool overflowed(Out z) {
  return is_infinite(convert<Holder<Out>>(z));
}
