// The sums of one step of the lambda search, through the skeleton in reduce.cuh.
// `PowerProbe` and `PowerSums` in gpuscale/summaries.py define them.
#include "logs.cuh"
#include "reduce.cuh"

constexpr int TERMS = 5;
constexpr int SUMS = 2 + 2 * TERMS;  // count, logs, values, squares

template <int SIDES> struct PowerPartial {
  double sums[SIDES][SUMS];

  __device__ void merge(const PowerPartial& other) {
#pragma unroll
    for (int side = 0; side < SIDES; side++)
#pragma unroll
      for (int k = 0; k < SUMS; k++) sums[side][k] += other.sums[side][k];
  }

  // As (SUMS, SIDES, features).
  __device__ void publish(double* column, i64 features) const {
#pragma unroll
    for (int side = 0; side < SIDES; side++)
#pragma unroll
      for (int k = 0; k < SUMS; k++) column[(k * SIDES + side) * features] = sums[side][k];
  }
};

// The Taylor coefficients in the rate of expm1(rate u) / rate. With v = rate u, the k-th is
// u^(k + 1) times the integral of s^k exp(v s) / k! over [0, 1]. Those integrals follow from each
// other stably upwards for large v, and downwards from a series for small v.
template <class Real>
__device__ inline void power_coefficients(Real u, Real rate, Real (&coefficients)[TERMS]) {
  constexpr Real inverse_factorials[TERMS] = {1, 1, Real(1) / 2, Real(1) / 6, Real(1) / 24};
  const Real v = rate * u, growth = quick_exp(v);
  Real integrals[TERMS];
  if (fabs(v) < Real(1.5)) {
    integrals[TERMS - 1] = growth * exp_series<TERMS, is_float<Real> ? 13 : 20>(-v);
#pragma unroll
    for (int k = TERMS - 1; k > 0; k--)
      integrals[k - 1] = fma(-v, integrals[k], growth * inverse_factorials[k]);
  } else {
    const Real reciprocal = quick_reciprocal(v);
#pragma unroll
    for (int k = 0; k < TERMS; k++)
      integrals[k] = fma(growth, inverse_factorials[k], k ? -integrals[k - 1] : -1) * reciprocal;
  }
  Real power = u;
#pragma unroll
  for (int k = 0; k < TERMS; k++) {
    coefficients[k] = power * integrals[k];
    power *= u;
  }
}

// Table rows: offset, offset_low; then for each side anchor, anchor_low, base, stretch, rate.
template <class Value, int SIDES> struct PowerSums {
  using Real = Value;
  using Partial = PowerPartial<SIDES>;
  static constexpr int BLOCKS = 2;
  LogAxis<Real> axes[SIDES];
  Real stretches[SIDES], rates[SIDES];
  Real recent[SIDES][SUMS];  // float32 sums stay short: they are moved to `total` every few batches
  Partial total;
  int batches;

  __device__ void start(Column<Real> column) {
    batches = 0;
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      const int row = 2 + 5 * side;
      axes[side] = {column[0], column[1], column[row], column[row + 1],
                    Divisor<Real>(column[row + 2])};
      stretches[side] = column[row + 3];
      rates[side] = column[row + 4];
#pragma unroll
      for (int k = 0; k < SUMS; k++) total.sums[side][k] = recent[side][k] = 0;
    }
  }

  template <int U> __device__ void add(const Real (&values)[U]) {
    // All logarithms first: they have no branches, and so overlap.
    Real logs[U];
#pragma unroll
    for (int i = 0; i < U; i++) {
      const Real x = values[i];
      const Real stretch = side_of(is_negative(x), stretches[0], stretches[SIDES - 1]);
      const Real u = SIDES == 1 ? axes[0].to_log(x)
                                : side_of(is_negative(x), axes[0], axes[SIDES - 1]).to_log(fabs(x));
      logs[i] = x == x ? stretch * u : 0;  // at zero every term but the count is zero
    }
#pragma unroll
    for (int i = 0; i < U; i++) {
      const Real x = values[i];
      Real coefficients[TERMS];
      power_coefficients(logs[i], side_of(is_negative(x), rates[0], rates[SIDES - 1]),
                         coefficients);
      if (is_negative(x)) accumulate(recent[SIDES - 1], x == x, logs[i], coefficients);
      else accumulate(recent[0], x == x, logs[i], coefficients);
    }
    if (is_float<Real> && ++batches % (32 / U) == 0) flush();
  }

  __device__ static bool is_negative(Real x) { return SIDES == 2 && !exact::at_most(Real(0), x); }

  __device__ static void accumulate(Real (&sums)[SUMS], bool present, Real u,
                                    const Real (&c)[TERMS]) {
    sums[0] += present;
    sums[1] += u;
#pragma unroll
    for (int k = 0; k < TERMS; k++) {
      sums[2 + k] += c[k];
#pragma unroll
      for (int i = 0; 2 * i <= k; i++)
        sums[2 + TERMS + k] = fma(2 * i < k ? c[i] + c[i] : c[i], c[k - i], sums[2 + TERMS + k]);
    }
  }

  __device__ void flush() {
#pragma unroll
    for (int side = 0; side < SIDES; side++)
#pragma unroll
      for (int k = 0; k < SUMS; k++) {
        total.sums[side][k] += recent[side][k];
        recent[side][k] = 0;
      }
  }

  __device__ Partial finish() {
    flush();
    return total;
  }
};
