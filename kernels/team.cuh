// Reductions among some threads of a block, in a fixed order.
#pragma once
#include "numbers.cuh"

struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Least { template <class T> __device__ T operator()(T a, T b) const { return a < b ? a : b; } };
struct Most { template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; } };

// `size` threads whose indices are `spacing` apart; both are powers of two. A team within a warp
// is on its own, but if teams span warps, the whole block must reduce together.
struct Team {
  u32 size, spacing;

  __device__ u32 member() const { return threadIdx.x / spacing % size; }

  // Every member gets the result.
  template <class T, class Combine> __device__ T reduce(T value, Combine combine) const {
    const u32 span = size * spacing;
    value = within_warp(value, combine);
    if (span <= 32 || size == 1) return value;

    __shared__ T posted[1024];
    __syncthreads();  // the last reduction may still be reading
    posted[threadIdx.x] = value;
    __syncthreads();
    // The members in this warp share out the team's other warps, then combine once more.
    const u32 gap = spacing < 32 ? 32 : spacing, sharers = gap / spacing, warps = span / gap;
    const u32 origin = threadIdx.x / span * span + threadIdx.x % gap;
    const u32 used = sharers < warps ? sharers : warps, first = member() % used;
    value = posted[origin + first * gap];
    for (u32 warp = first + used; warp < warps; warp += used) value = combine(value, posted[origin + warp * gap]);
    return Team{used, spacing}.within_warp(value, combine);
  }

  template <class T, class Combine> __device__ T within_warp(T value, Combine combine) const {
    const u32 span = size * spacing < 32 ? size * spacing : 32;
    const u32 mask = ~0u >> (32 - span) << (threadIdx.x % 32 & ~(span - 1));
    for (u32 distance = spacing; distance < span; distance *= 2) value = combine(value, __shfl_xor_sync(mask, value, distance));
    return value;
  }
};
