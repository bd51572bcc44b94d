// Copies chosen rows of a block, as words of the values' size, into a row-major (count, features).
#include "numbers.cuh"

template <class Word>
__global__ void take_rows(const Word* x, i64 features, i64 inner, i64 outer_stride,
                          i64 feature_stride, i64 inner_stride, const i64* rows, i64 count,
                          Word* out) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count * features) return;
  const i64 row = rows[index / features];
  out[index] = x[row / inner * outer_stride + index % features * feature_stride +
                 row % inner * inner_stride];
}
