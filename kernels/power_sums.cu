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
};

// The Taylor coefficients in the rate of expm1(rate u) / rate. With v = rate u, the k-th is
// u^(k + 1) times the integral of s^k exp(v s) / k! over [0, 1]. Those integrals follow from each
// other stably upwards for large v, and downwards from a series for small v.
template <class Real> __device__ inline void power_coefficients(Real u, Real rate, Real (&coefficients)[TERMS]) {
  constexpr Real inverse_factorials[TERMS] = {1, 1, Real(1) / 2, Real(1) / 6, Real(1) / 24};
  const Real v = rate * u, growth = quick_exp(v), reciprocal = quick_divide(Real(1), v);
  Real downwards[TERMS];
  downwards[TERMS - 1] = exp_series<TERMS, is_float<Real> ? 13 : 22>(-v);
#pragma unroll
  for (int k = TERMS - 1; k > 0; k--) downwards[k - 1] = fma(-v, downwards[k], inverse_factorials[k]);

  Real upwards = 1, power = u;
#pragma unroll
  for (int k = 0; k < TERMS; k++) {
    upwards = fma(growth, inverse_factorials[k], -upwards) * reciprocal;
    coefficients[k] = power * (fabs(v) < Real(1.5) ? growth * downwards[k] : upwards);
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
      axes[side] = {column[0], column[1], column[row], column[row + 1], Divisor<Real>(column[row + 2])};
      stretches[side] = column[row + 3];
      rates[side] = column[row + 4];
#pragma unroll
      for (int k = 0; k < SUMS; k++) total.sums[side][k] = recent[side][k] = 0;
    }
  }

  template <int U> __device__ void add(const Real (&values)[U]) {
#pragma unroll
    for (Real x : values) add_one(x);
    if (is_float<Real> && ++batches % (32 / U) == 0) flush();
  }

  __device__ void add_one(Real x) {
    const bool negative = SIDES == 2 && !exact::at_most(Real(0), x);
    const Real stretch = side_of(negative, stretches[0], stretches[SIDES - 1]);
    const Real u = stretch * (SIDES == 1 ? axes[0].to_log(x) : side_of(negative, axes[0], axes[SIDES - 1]).to_log(fabs(x)));
    Real c[TERMS];
    power_coefficients(u, side_of(negative, rates[0], rates[SIDES - 1]), c);
    const Real twice = c[0] + c[0];
    const Real terms[SUMS] = {1, u, c[0], c[1], c[2], c[3], c[4],
                              c[0] * c[0], twice * c[1], fma(twice, c[2], c[1] * c[1]),
                              fma(twice, c[3], (c[1] + c[1]) * c[2]),
                              fma(twice, c[4], fma(c[1] + c[1], c[3], c[2] * c[2]))};
#pragma unroll
    for (int side = 0; side < SIDES; side++)
#pragma unroll
      for (int k = 0; k < SUMS; k++) recent[side][k] = x == x && negative == side ? recent[side][k] + terms[k] : recent[side][k];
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
