// Count, minimum and maximum of each column, through the skeleton in reduce.cuh.
#include "reduce.cuh"

struct ExtremaPartial {
  double count, minimum, maximum;

  __device__ void merge(const ExtremaPartial& other) {
    count += other.count;
    minimum = fmin(minimum, other.minimum);
    maximum = fmax(maximum, other.maximum);
  }

  // Adding zero turns -0.0 into 0.0: which of the two a minimum finds is a matter of order.
  __device__ void publish(double* column, i64 features) const {
    column[0] = count;
    column[features] = minimum + 0.0;
    column[2 * features] = maximum + 0.0;
  }
};

template <class Value> struct Extrema {
  using Real = Value;
  using Partial = ExtremaPartial;
  static constexpr int BLOCKS = 4;
  u32 count;
  Real minimum, maximum;

  __device__ void start(Column<Real>) {
    count = 0;
    minimum = maximum = not_a_number<Real>();
  }

  template <int U> __device__ void add(const Real (&values)[U]) {
#pragma unroll
    for (Real x : values) {
      count += x == x;
      minimum = exact::lesser(minimum, x);
      maximum = exact::greater(maximum, x);
    }
  }

  __device__ Partial finish() const {
    return {double(count), convert<double>(minimum), convert<double>(maximum)};
  }
};
