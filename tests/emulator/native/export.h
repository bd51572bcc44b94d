// EXPORT_KERNEL(name<types>) describes a kernel to the scheduler, through `exported_kernel()`.
#pragma once
#include <type_traits>
#include <utility>

#include "scheduler.h"

namespace emulator {

template <class T>
constexpr char kind = std::is_pointer_v<T> ? 'p'
                      : std::is_floating_point_v<T> ? 'f'
                      : std::is_class_v<T> ? 's' : 'i';

static void* shared_anchor() {
  __shared__ char anchor;
  return &anchor;
}

template <auto function, class Signature = decltype(function)>
struct Export;

template <auto function, class... Parameters>
struct Export<function, void (*)(Parameters...)> {
  // Arguments arrive as for cuLaunchKernel: pointers to the values, which need not be aligned.
  template <class T>
  static T read(void* argument) {
    alignas(T) char value[sizeof(T)];
    __builtin_memcpy(value, argument, sizeof value);
    return *reinterpret_cast<T*>(value);
  }
  template <size_t... i>
  static void call(void** arguments, std::index_sequence<i...>) {
    function(read<Parameters>(arguments[i])...);
  }
  static void body(void** arguments) { call(arguments, std::index_sequence_for<Parameters...>{}); }

  static constexpr int sizes[] = {sizeof(Parameters)..., 0};
  static constexpr char kinds[] = {kind<Parameters>..., 0};
  static constexpr Kernel kernel{body, shared_anchor, sizeof...(Parameters), sizes, kinds};
};

}  // namespace emulator

#define EXPORT_KERNEL(...)                                                         \
  extern "C" __attribute__((externally_visible)) const emulator::Kernel* exported_kernel() { \
    return &emulator::Export<&__VA_ARGS__>::kernel;                                \
  }
