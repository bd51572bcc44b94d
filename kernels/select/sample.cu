// Sorts some rows of each column in shared memory. select/keys.cuh has the whole scheme.
#include "select/keys.cuh"
#include "team.cuh"
#include "walk.cuh"

extern __shared__ __align__(16) unsigned char shared_bytes[];

// One block a column. `size` is a power of two of keys in shared memory.
template <class T, class Real>
__global__ void __launch_bounds__(512)
    sort_sample(const T* x, Layout layout, const double* centers, i64 size, i64 intervals,
                Levels levels, Bits<Real>* splitters, Bits<Real>* answers, i64* counts,
                u64* status) {
  using Key = Bits<Real>;
  Key* keys = reinterpret_cast<Key*>(shared_bytes);
  const i64 column = blockIdx.x, rows = layout.segments * layout.length;
  const Ranked<Real> ranked(centers, column, true);
  const bool whole = rows <= size;

  u32 present = 0;
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
    i64 row = i;
    if (!whole) {  // one row from each stretch, so that neither order nor a period misleads
      const u64 mixed = (i + 1) * 0x9e3779b97f4a7c15ull, first = i * rows / size;
      row = first +
            ((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ull >> 16) % ((i + 1) * rows / size - first);
    }
    Real value = not_a_number<Real>();
    if (row < rows)
      value = convert<Real>(
          x[column * layout.feature_stride + row / layout.length * layout.segment_stride +
            row % layout.length * layout.stride]);
    if (is_infinite(value)) atomicMax(status + SAW_INFINITY, 1ull);
    value = ranked(value);
    keys[i] = value == value ? key_of(value) : NO_KEY<Key>;
    present += value == value;
  }
  present = Team<1024>{blockDim.x, 1}.reduce(present, Sum());
  __syncthreads();

  for (u32 sorted = 2; sorted <= size; sorted *= 2) {  // bitonic
    for (u32 distance = sorted / 2; distance > 0; distance /= 2) {
      for (u32 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const u32 i = 2 * pair - (pair & (distance - 1));
        const Key a = keys[i], b = keys[i + distance];
        if ((a > b) == !(i & sorted)) keys[i] = b, keys[i + distance] = a;
      }
      __syncthreads();
    }
  }

  if (whole && threadIdx.x == 0) counts[column] = present;
  for (i64 target = threadIdx.x; target < 2 * levels.count; target += blockDim.x)
    answers[column * 2 * levels.count + target] =
        whole && present ? keys[levels.rank(target, present)] : NO_KEY<Key>;
  if (whole) return;
  for (u32 i = threadIdx.x; i <= intervals; i += blockDim.x)
    splitters[column * (intervals + 1) + i] =
        present ? keys[i * (present - 1) / intervals] : ZERO_KEY<Real>;
}
