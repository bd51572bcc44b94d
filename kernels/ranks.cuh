// The quantile map of U values of one column. `Quantile` in gpuscale/maps.py defines it.
#pragma once
#include "logs.cuh"
#include "tables.cuh"

constexpr double NORMAL_TAIL = 1e-7, NORMAL_LIMIT = 5.199337582605575;

// The table has at least two rows. Offset is int in shared memory, and i64 in a global
// table, which may be larger.
template <class Value, bool INVERSE, bool NORMAL, class Offset> struct Ranks {
  using Real = Value;
  TableColumn<Offset> knots;
  int count;

  template <class In, int U> __device__ void map(Real (&values)[U], int& flags) const {
#pragma unroll
    for (Real x : values) flags |= is_infinite(x) ? BAD_INPUT : 0;
    if constexpr (INVERSE) {
#pragma unroll
      for (Real& z : values) z = z == z ? value_at<In>(z) : z;
    } else {
      score(values);
    }
  }

 private:
  template <int U> __device__ void score(Real (&values)[U]) const {
    // The last knot at or below each value, and the last below it: they differ only on a tie.
    Offset last[U], before[U];
    knots.find_last(count - 1, 1, values, last, [](Real knot, Real x) { return exact::at_most(knot, x); });
    bool tied = false;
#pragma unroll
    for (int u = 0; u < U; u++) {
      before[u] = last[u] - knots.row_bytes;
      tied |= last[u] > knots.first && exact::at_most(values[u], knot(before[u]));
    }
    if (tied) knots.find_last(count - 1, 1, values, before, [](Real knot, Real x) { return !exact::at_most(x, knot); });

    const Real lowest = knot(knots.first), highest = knot(knots.row(count - 1));
#pragma unroll
    for (int u = 0; u < U; u++) {
      const Real x = values[u], inside = score_of(x, last[u], tied ? knots.span(last[u] - before[u]) : 0);
      values[u] = exact::at_most(x, lowest) ? Real(NORMAL ? -NORMAL_LIMIT : 0)
                  : exact::at_most(highest, x) ? Real(NORMAL ? NORMAL_LIMIT : 1) : inside;
    }
  }

  // For x from the knot at `offset` up to the next, and equal to `ties` knots if that is above 1.
  __device__ Real score_of(Real x, Offset offset, int ties) const {
    Real lower = knot(offset), upper = knot(offset + knots.row_bytes);
    // A power of two brings a gap that overflows, or is near the subnormals, into range.
    const Real gap = upper - lower;
    const Real factor = gap > Real(is_float<Real> ? 1e37 : 1e307) ? 0x1p-8f : gap < Real(is_float<Real> ? 1e-30 : 1e-300) ? 0x1p90f : 1;
    x = exact::product(x, factor), lower = exact::product(lower, factor), upper = exact::product(upper, factor);
    const Real per_gap = quick_reciprocal(upper - lower), middle = ties > 1 ? Real(ties - 1) / 2 : 0;

    const int index = knots.index(offset);
    const Real reached = fma(x - lower, per_gap, index - middle), below = reached > index + 1 ? index + 1 : reached;
    const Divisor<Real> steps(count - 1);
    if (!NORMAL) return steps.divide(below);
    // From the nearer end: a rank near 1 has too few digits left for its score.
    const Real above = (x == lower ? 1 : (upper - x) * per_gap) + (count - 2 - index + middle);
    const Real tail = steps.divide(below < above ? below : above);
    if (!(tail > Real(NORMAL_TAIL))) return tail != tail ? tail : Real(below < above ? -NORMAL_LIMIT : NORMAL_LIMIT);
    Real score;
    if constexpr (is_float<Real>) score = normcdfinvf(tail);
    else score = normcdfinv(tail);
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
    const int index = min(int(position), count - 1), next = index < count - 1 ? index + 1 : index;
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
