// Reductions among some threads of a block, in a fixed order.
#pragma once
#include "numbers.cuh"

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Least {
  template <class T> __device__ T operator()(T a, T b) const { return a < b ? a : b; }
};
struct Most {
  template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// `size` threads whose indices are `spacing` apart; both are powers of two. All of a block of
// up to THREADS reduce together, unless teams are PARTING: each within one warp, and on its own.
template <int THREADS, bool PARTING = false> struct Team {
  u32 size, spacing;

  __device__ int size_bits() const { return __ffs(size) - 1; }
  __device__ u32 member() const { return threadIdx.x >> (__ffs(spacing) - 1) & (size - 1); }

  // Combines each of N values over the team. Every member gets the results.
  template <class T, int N, class Combine>
  __device__ void reduce_each(T (&values)[N], Combine combine) const {
    within_warp(values, combine);
    const u32 span = size * spacing;
    if (PARTING || span <= 32 || size == 1) return;

    // Each warp posts its result. The members in a warp share out the posts and combine again.
    __shared__ T posts[N][THREADS];
    const u32 gap = spacing < 32 ? 32 : spacing, warps = span >> (__ffs(gap) - 1);
    const u32 sharers = Least()(size >> (__ffs(warps) - 1), warps),
              first = member() & (sharers - 1);
    const u32 origin = (threadIdx.x & -span) + (threadIdx.x & (gap - 1));
    __syncthreads();  // the last reduction may still be reading
#pragma unroll
    for (int i = 0; i < N; i++) posts[i][threadIdx.x] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = posts[i][origin + first * gap];
#pragma unroll 1
    for (u32 warp = first + sharers; warp < warps; warp += sharers)
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = combine(values[i], posts[i][origin + warp * gap]);
    Team{sharers, spacing}.within_warp(values, combine);
  }

  template <class T, class Combine> __device__ T reduce(T value, Combine combine) const {
    T values[1] = {value};
    reduce_each(values, combine);
    return values[0];
  }

 private:
  template <class T, int N, class Combine>
  __device__ void within_warp(T (&values)[N], Combine combine) const {
    const u32 span = Least()(size * spacing, 32u), mask = ~0u >> (32 - span)
                                                                     << (threadIdx.x % 32 & -span);
#pragma unroll 1
    for (u32 distance = spacing; distance < span; distance *= 2)
#pragma unroll
      for (int i = 0; i < N; i++)
        values[i] = combine(values[i], __shfl_xor_sync(PARTING ? mask : ~0u, values[i], distance));
  }
};
