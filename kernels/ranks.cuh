// The quantile map of U values of one column. `Quantile` in gpuscale/maps.py defines it.
#pragma once
#include "logs.cuh"
#include "walk.cuh"

constexpr double NORMAL_LIMIT = 5.199337582605575;

// Offset is int in shared memory, and i64 in a global table, which may be larger.
template <class Value, bool INVERSE, bool NORMAL, class Offset> struct Ranks {
  using Real = Value;
  const Real* knots;
  int count;
  Offset stride;

  template <class In, int U> __device__ void map(Real (&values)[U], int& flags) const {
#pragma unroll
    for (Real x : values) flags |= is_infinite(x) ? BAD_INPUT : 0;
    Offset found[U];
    if (!INVERSE) find_last(knots, count, stride, values, found, [](Real knot, Real x) { return exact::at_most(knot, x); });
    const Real lowest = knots[0], highest = knots[(count - 1) * stride];
#pragma unroll
    for (int u = 0; u < U; u++) {
      const Real x = values[u];
      if (x != x || lowest != lowest) values[u] = not_a_number<Real>();
      else if (INVERSE) values[u] = value_at<In>(x);
      else if (exact::at_most(x, lowest)) values[u] = NORMAL ? -NORMAL_LIMIT : 0;
      else if (exact::at_most(highest, x)) values[u] = NORMAL ? NORMAL_LIMIT : 1;
      else values[u] = score_of(x, found[u]);
    }
  }

 private:
  // x is strictly inside the table, at or above the knot at `offset` and below the next.
  __device__ Real score_of(Real x, Offset offset) const {
    const Real lower = knots[offset], upper = knots[offset + stride], gap = upper - lower;
    const int index = index_at(offset);
    Real from_lower = quick_divide(x - lower, gap), to_upper = quick_divide(upper - x, gap);
    if (!(gap > Real(is_float<Real> ? 1e-30 : 0) && gap < Real(is_float<Real> ? 1e37 : 1e308))) {
      const double factor = gap > 1 ? 0.5 : 1, at = convert<double>(x) * factor;
      const double low = convert<double>(lower) * factor, high = convert<double>(upper) * factor;
      from_lower = (at - low) / (high - low);
      to_upper = (high - at) / (high - low);
    }
    if (exact::at_most(x, lower) && exact::at_most(x, knots[offset - stride])) {
      const Real tied[1] = {x};
      Offset before[1];
      find_last(knots, index, stride, tied, before, [](Real knot, Real x) { return !exact::at_most(x, knot); });
      from_lower = Real(index_at(before[0]) + 1 - index) / 2;
      to_upper = 1 - from_lower;
    }
    const Real below = index + from_lower, above = (count - 2 - index) + to_upper;
    const Divisor<Real> steps(count - 1);
    if (!NORMAL) return steps.divide(below);
    // From the nearer end: a rank near 1 has too few digits left for its score.
    const Real tail = steps.divide(fmin(below, above));
    Real score;
    if constexpr (is_float<Real>) score = normcdfinvf(fmaxf(tail, 1e-8f));
    else score = normcdfinv(tail);
    score = fmax(score, Real(-NORMAL_LIMIT));
    return below <= above ? score : -score;
  }

  __device__ int index_at(Offset offset) const {
    // Offsets in shared memory are small enough for float32, which divides sooner than integers.
    if constexpr (sizeof(Offset) == 4) return __fdividef(offset + 0.5f, stride);
    else return offset / stride;
  }

  template <class In> __device__ Real value_at(Real z) const {
    const bool from_top = NORMAL && z > 0;
    Real rank = fmin(fmax(z, Real(0)), Real(1));
    if (NORMAL) {
      using Stored = Either<is_half<In> || is_float<In>, In, double>;
      const Real limit = convert<Real>(convert<Stored>(NORMAL_LIMIT));
      rank = fabs(z) >= limit ? 0 : erfc(fabs(z) * Real(0.7071067811865476)) / 2;
    }
    const Real position = rank * (count - 1);
    const int index = position, next = index < count - 1 ? index + 1 : index;
    const Real fraction = fma(rank, Real(count - 1), -Real(index));
    const Real from = knots[(from_top ? count - 1 - index : index) * stride];
    const Real to = knots[(from_top ? count - 1 - next : next) * stride];
    if (fraction <= 0 || bits_of(from) == bits_of(to)) return from;
    const Real gap = to - from;
    if (is_finite(gap) && fabs(gap) > Real(is_float<Real> ? 1e-30 : 0)) return fma(gap, fraction, from);
    return convert<Real>(convert<double>(from) * (1 - double(fraction)) + convert<double>(to) * fraction);
  }
};

template <class Formula, class Out, class In>
__device__ inline Out rank_value(In x, const typename Formula::Real* table, i64 levels, i64 features, i64 column, int& flags) {
  typename Formula::Real values[1] = {convert<typename Formula::Real>(x)};
  Formula{table + column, int(levels), features}.template map<In>(values, flags);
  return convert<Out>(values[0]);
}
