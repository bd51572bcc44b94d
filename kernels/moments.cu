// Count, mean and standard deviation of each column, through the skeleton in reduce.cuh.
#include "float_moments.cuh"
#include "reduce.cuh"

// Stands for squares that underflowed, which must be told from those of a constant column.
__device__ inline double smallest_double() { return from_bits(u64(1)); }

// The mean is mean + mean_low, and `squares` sums the squared deviations from it.
struct alignas(16) MomentsPartial {
  double count, mean, mean_low, squares;

  // Chan's update. It steps from the heavier side, so that a lone outlier costs no digits.
  __device__ void merge(const MomentsPartial& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const double total = count + other.count;
    const double gap = (other.mean - mean) + (other.mean_low - mean_low);
    const bool heavier = count >= other.count;
    const double share = (heavier ? other.count : count) / total;
    squares += other.squares + gap * gap * (share * (heavier ? count : other.count));
    if (squares == 0 && gap != 0) squares = smallest_double();

    if (heavier) set_mean(mean, mean_low + gap * share);
    else set_mean(other.mean, other.mean_low - gap * share);
    count = total;
  }

  // Writes count, mean, mean_low and the deviation; the last three are NaN for an empty column.
  // A negative deviation says that the squares left float64's range, or met infinity.
  __device__ void publish(double* column, i64 features) {
    constexpr double SMALLEST_SAFE_VARIANCE = 1e-280;
    set_mean(count > 0 ? mean : not_a_number<double>(), mean_low);
    double deviation = sqrt(squares / count);
    if (squares > 0 && squares < SMALLEST_SAFE_VARIANCE * fmax(count, 1.0))
      deviation = -fmax(deviation, smallest_double());
    if (count > 0 && !(is_finite(squares) && is_finite(mean))) deviation = -infinity<double>();
    column[0] = count;
    column[features] = mean;
    column[2 * features] = mean_low;
    column[3 * features] = deviation;
  }

 private:
  // Knuth's two-sum: mean + mean_low becomes exactly a + b.
  __device__ void set_mean(double a, double b) {
    mean = a + b;
    const double added = mean - a;
    mean_low = (a - (mean - added)) + (b - added);
  }
};

template <class Value> struct Moments;

template <> struct Moments<float> : FloatMoments {
  using Real = float;
  using Partial = MomentsPartial;
  static constexpr int BLOCKS = 3;

  __device__ void start(Column<float>) {}
  __device__ Partial finish() const {
    if (count == 0) return {0, 0, 0, 0};
    // Both products are exact for a nearly constant lane, whose rounded pivot makes them cancel.
    const double step = unit(), total = sum.value() * step, shift = total / count;
    const double centred = (squares.value() * step * step * count - total * total) / count;
    return {double(count), pivot * step, shift, centred < 0 ? 0 : centred};
  }
};

// The table is null or one row: a power of two to multiply by first.
template <> struct Moments<double> {
  using Real = double;
  using Partial = MomentsPartial;
  static constexpr int BLOCKS = 3;
  u32 count = 0;
  bool varies = false;
  double prescale, pivot = 0, sum = 0, squares = 0;  // sums of deviations from the pivot

  __device__ void start(Column<double> column) { prescale = column.table ? column[0] : 1; }

  template <int U> __device__ void add(const double (&values)[U]) {
    // The highest bit that differs is above all of the earlier count's just when it is a new one.
    const u32 earlier = count - U;
    const bool passed_power_of_two = (count ^ earlier) > earlier;
    if (count <= U || passed_power_of_two) move_pivot(values);
#pragma unroll
    for (double x : values) {
      if (x == x) {
        const double deviation = x * prescale - pivot;
        count++;
        sum += deviation;
        squares = fma(deviation, deviation, squares);
        varies |= deviation != 0;
      }
    }
  }

  // The pivot starts on a value and moves to the mean as the count passes a power of two, so the
  // sum of squares never grows far beyond what is left of it after centring.
  template <int U> __device__ void move_pivot(const double (&values)[U]) {
    if (count == 0) {
#pragma unroll
      for (double x : values) pivot = x == x ? x * prescale : pivot;
      return;
    }
    const double moved = fma(sum, double(quick_reciprocal(float(count))), pivot);
    const double step = moved - pivot;
    const double rest = fma(-double(count), step, sum);
    squares -= step * (sum + rest);
    sum = rest;
    pivot = moved;
  }

  __device__ Partial finish() const {
    if (count == 0) return {0, 0, 0, 0};
    const double shift = sum / count, centred = squares - sum * shift;
    return {double(count), pivot, shift, centred <= 0 ? varies * smallest_double() : centred};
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
    const double* weight = weights + segment * segment_stride + walk.position * stride;
    for (; run.packs > 0; run.advance(1)) {
      const double value = convert<double>(x[run.offset]);
      infinite |= is_infinite(value);
      if (value == value) total.merge({*weight, value * prescale, 0, 0});
      weight += layout.along * stride;
    }
  });
  // Infinity is refused even in a row that weighs nothing.
  partials[walk.number] = infinite ? MomentsPartial{1, 0, 0, infinity<double>()} : total;
}
