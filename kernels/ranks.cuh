// The quantile map of U values of one column. `Quantile` in gpuscale/maps.py defines it.
#pragma once
#include "logs.cuh"
#include "tables.cuh"

constexpr double NORMAL_LIMIT = 5.199337582605575;

// Offset is int in shared memory, and i64 in a global table, which may be larger.
template <class Value, bool INVERSE, bool NORMAL, class Offset> struct Ranks {
  using Real = Value;
  TableColumn<Offset> knots;
  int count;

  template <class In, int U> __device__ void map(Real (&values)[U], int& flags) const {
#pragma unroll
    for (Real x : values) flags |= is_infinite(x) ? BAD_INPUT : 0;
    Offset found[U];
    if (!INVERSE) knots.find_last(count, 1, values, found, [](Real knot, Real x) { return exact::at_most(knot, x); });
    const Real lowest = knot(knots.first), highest = knot(knots.row(count - 1));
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
    const Real lower = knot(offset), upper = knot(offset + knots.row_bytes), gap = upper - lower;
    const int index = knots.index(offset);
    Real from_lower = quick_divide(x - lower, gap), to_upper = quick_divide(upper - x, gap);
    if (!(gap > Real(is_float<Real> ? 1e-30 : 0) && gap < Real(is_float<Real> ? 1e37 : 1e308))) {
      const double factor = gap > 1 ? 0.5 : 1, at = convert<double>(x) * factor;
      const double low = convert<double>(lower) * factor, high = convert<double>(upper) * factor;
      from_lower = (at - low) / (high - low);
      to_upper = (high - at) / (high - low);
    }
    if (exact::at_most(x, lower) && exact::at_most(x, knot(offset - knots.row_bytes))) {
      const Real tied[1] = {x};
      Offset before[1];
      knots.find_last(index, 1, tied, before, [](Real knot, Real x) { return !exact::at_most(x, knot); });
      from_lower = Real(knots.index(before[0]) + 1 - index) / 2;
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

  __device__ Real knot(Offset offset) const { return knots.template at<Real>(offset); }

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
    const Real from = knot(knots.row(from_top ? count - 1 - index : index));
    const Real to = knot(knots.row(from_top ? count - 1 - next : next));
    if (fraction <= 0 || bits_of(from) == bits_of(to)) return from;
    const Real gap = to - from;
    if (is_finite(gap) && fabs(gap) > Real(is_float<Real> ? 1e-30 : 0)) return fma(gap, fraction, from);
    return convert<Real>(convert<double>(from) * (1 - double(fraction)) + convert<double>(to) * fraction);
  }
};

template <class Formula, class Out, class In>
__device__ inline Out rank_value(In x, const typename Formula::Real* table, i64 levels, i64 features, i64 column, int& flags) {
  typename Formula::Real values[1] = {convert<typename Formula::Real>(x)};
  constexpr i64 size = sizeof(*table);
  Formula{{(unsigned char*)table, column * size, features * size}, int(levels)}.template map<In>(values, flags);
  return convert<Out>(values[0]);
}
