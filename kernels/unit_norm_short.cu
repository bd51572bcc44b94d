// Divides contiguous rows of a few values by their norms; `out` may be `x`.
//
// Such rows straddle packs, so a CUDA block moves its stretch of rows through shared memory in
// packs of V, and there each thread takes ROWS whole rows.
#include "norms.cuh"

template <class In, class Out, class Real, Norm NORM, int FEATURES, int ROWS, int V, int THREADS>
__global__ void __launch_bounds__(THREADS)
    unit_short_rows(const In* x, Out* out, int* report, i64 size) {
  constexpr int STRETCH = THREADS * ROWS * FEATURES, PACKS = (STRETCH / V + THREADS - 1) / THREADS;
  __shared__ __align__(16) Real staged[STRETCH];
  const i64 start = i64(blockIdx.x) * STRETCH;
  const int count = min(size - start, i64(STRETCH));

  auto move = [&](const auto* from, auto* to, auto source, auto target) {
    Pack<decltype(source), V> packs[PACKS];
#pragma unroll
    for (int p = 0; p < PACKS; p++) {
      const int at = (p * THREADS + int(threadIdx.x)) * V;
      if (at + V <= count) packs[p] = load_pack<V>(from + at);
    }
#pragma unroll
    for (int p = 0; p < PACKS; p++) {
      const int at = (p * THREADS + int(threadIdx.x)) * V;
      if (at + V > count) break;
      Pack<decltype(target), V> pack;
#pragma unroll
      for (int lane = 0; lane < V; lane++)
        pack.lane[lane] = convert<decltype(target)>(packs[p].lane[lane]);
      store_pack(to + at, pack);
    }
    // The values after the last whole pack.
    if (const int at = count / V * V + threadIdx.x; at < count)
      to[at] = convert<decltype(target)>(from[at]);
  };

  move(x + start, staged, In(), Real());
  __syncthreads();
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const int at = (r * THREADS + int(threadIdx.x)) * FEATURES;
    if (at >= count) break;
    Real row[FEATURES];
#pragma unroll
    for (int i = 0; i < FEATURES; i++) row[i] = staged[at + i];
    ScaledSum<Real, NORM> sum;
    sum.add(row);
    const Divisor<Real> norm = sum.divisor(report);
#pragma unroll
    for (int i = 0; i < FEATURES; i++) staged[at + i] = norm.divide(sum.scaled(row[i]));
  }
  __syncthreads();
  move(staged, out + start, Real(), Out());
}
