// Barriers, warp operations, atomics and cache-hinted memory access.
#pragma once
#include <string.h>

#include <type_traits>

#include "scheduler.h"

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return emulator::meet_block(line, vote);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulator::meet_block(line, vote) > 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return emulator::meet_block(line, !vote) == 0;
}
inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(line, false); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

namespace emulator {
template <class T>
uint64_t bits_of(T value) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  const uint64_t bits = meet_warp(WarpOperation::shuffle, mask, bits_of(value), source);
  memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}
}  // namespace emulator

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::meet_warp(emulator::WarpOperation::sync, mask, 0);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::meet_warp(emulator::WarpOperation::ballot, mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
// Lanes may always have diverged, so the lane alone is a valid answer.
inline unsigned __activemask() { return 1u << emulator::lane(); }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::meet_warp(emulator::WarpOperation::match, mask, emulator::bits_of(value));
}
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = emulator::lane(), source = lane ^ flip;
  return emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

// No fiber is interrupted, so a load and a store suffice. They are atomic for TSan's sake.
#define EMULATE_ATOMIC(name, update, ...)                                 \
  template <class T>                                                      \
  T name(T* address, ##__VA_ARGS__, std::common_type_t<T> value) {        \
    T old;                                                                \
    __atomic_load(address, &old, __ATOMIC_RELAXED);                       \
    T updated = update;                                                   \
    __atomic_store(address, &updated, __ATOMIC_RELAXED);                  \
    return old;                                                           \
  }
EMULATE_ATOMIC(atomicAdd, old + value)
EMULATE_ATOMIC(atomicSub, old - value)
EMULATE_ATOMIC(atomicMin, value < old ? value : old)
EMULATE_ATOMIC(atomicMax, value > old ? value : old)
EMULATE_ATOMIC(atomicAnd, old & value)
EMULATE_ATOMIC(atomicOr, old | value)
EMULATE_ATOMIC(atomicXor, old ^ value)
EMULATE_ATOMIC(atomicExch, value)
EMULATE_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
EMULATE_ATOMIC(atomicCAS, old == expected ? value : old, std::common_type_t<T> expected)

#define EMULATE_LOAD(name) \
  template <class T>       \
  T name(const T* address) { return *address; }
EMULATE_LOAD(__ldg)
EMULATE_LOAD(__ldca)
EMULATE_LOAD(__ldcg)
EMULATE_LOAD(__ldcs)
EMULATE_LOAD(__ldcv)

#define EMULATE_STORE(name) \
  template <class T>        \
  void name(T* address, std::common_type_t<T> value) { *address = value; }
EMULATE_STORE(__stcg)
EMULATE_STORE(__stcs)
EMULATE_STORE(__stwt)
