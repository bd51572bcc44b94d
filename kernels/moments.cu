// Count, mean and sum of squared deviations of each column, through the skeleton in reduce.cuh.
//
// Sums are in float64 for every input: three float64 instructions a value hide behind the memory
// traffic of a data-centre card, and the square of a float32 cannot overflow.
#include "reduce.cuh"

// Stands for squares that underflowed, which the host must tell from a constant column.
__device__ inline double smallest_double() { return from_bits(u64(1)); }

struct alignas(16) MomentsPartial {
  double count, mean, mean_low, squares;

  // Chan's update. It steps from the heavier side, so that a lone outlier costs no digits.
  __device__ void merge(const MomentsPartial& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const double total = count + other.count,
                 gap = (other.mean - mean) + (other.mean_low - mean_low);
    const bool heavier = count >= other.count;
    const double share = (heavier ? other.count : count) / total;
    squares += other.squares + gap * gap * (share * (heavier ? count : other.count));
    if (squares == 0 && gap != 0) squares = smallest_double();

    const double from = heavier ? mean : other.mean;
    const double step = heavier ? mean_low + gap * share : other.mean_low - gap * share;
    mean = from + step;
    const double taken = mean - from;
    mean_low = (from - (mean - taken)) + (step - taken);
    count = total;
  }
};

// The table, for float64 only, is null or one row: a power of two to multiply by first.
template <class Value> struct Moments {
  using Real = Value;
  using Partial = MomentsPartial;
  static constexpr int BLOCKS = 3;
  u32 count;
  bool varies;
  double prescale, pivot, sum, squares;  // sums of x - pivot

  __device__ void start(Column<Real> column) {
    count = 0;
    varies = false;
    pivot = sum = squares = 0;
    prescale = !is_float<Real> && column.table ? column[0] : 1;
  }

  __device__ double scaled(Real x) const {
    return is_float<Real> ? convert<double>(x) : x * prescale;
  }

  template <int U> __device__ void add(const Real (&values)[U]) {
    if (count <= U || (count ^ (count - U)) > count - U) move_pivot(values);
#pragma unroll
    for (Real x : values) {
      if (x == x) {
        const double deviation = scaled(x) - pivot;
        count++;
        sum += deviation;
        squares = fma(deviation, deviation, squares);
        if (!is_float<Real>) varies |= deviation != 0;
      }
    }
  }

  // The pivot starts on a value and moves to the mean as the count passes a power of two, so the
  // sum of squares never grows far beyond what is left of it after centring.
  template <int U> __device__ void move_pivot(const Real (&values)[U]) {
    if (count == 0) {
#pragma unroll
      for (Real x : values) pivot = x == x ? scaled(x) : pivot;
      return;
    }
    const double moved = fma(sum, double(quick_reciprocal(float(count))), pivot),
                 step = moved - pivot;
    const double rest = fma(-double(count), step, sum);
    squares -= step * (sum + rest);
    sum = rest;
    pivot = moved;
  }

  __device__ Partial finish() const {
    if (count == 0) return {0, 0, 0, 0};
    const double shift = sum / count, centred = squares - sum * shift,
                 least = varies ? smallest_double() : 0;
    return {double(count), pivot, shift, centred < least ? least : centred};
  }
};

// Weights can differ by any factor, which no pivot survives, so each value is merged on its own.
// The row at (segment, index) has weights[segment * segment_stride + index * stride].
template <class T>
__global__ void __launch_bounds__(256)
    weighted_moments(const T* x, Layout layout, const double* prescales, MomentsPartial* partials,
                     const double* weights, i64 segment_stride, i64 stride) {
  const Walk<1> walk(layout);
  if (!walk.active) return;
  const double prescale = prescales ? prescales[walk.first_column] : 1;
  MomentsPartial total = {0, 0, 0, 0};
  bool infinite = false;
  walk.each_run([&](Run<1> run, i64 segment) {
    for (i64 index = walk.position; run.packs > 0; index += layout.along, run.advance(1)) {
      const double value = convert<double>(x[run.offset]);
      infinite |= is_infinite(value);
      if (value == value)
        total.merge({weights[segment * segment_stride + index * stride], value * prescale, 0, 0});
    }
  });
  // Infinity is refused even in a row that weighs nothing.
  partials[walk.number] = infinite ? MomentsPartial{1, 0, 0, infinity<double>()} : total;
}
