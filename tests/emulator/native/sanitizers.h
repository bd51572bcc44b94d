// Tells ASan and TSan about fibers. The symbols are weak: null unless a sanitizer is preloaded.
#pragma once
#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_create_fiber
#pragma weak __tsan_switch_to_fiber

#define UNDER_ASAN if (__asan_poison_memory_region)
#define UNDER_TSAN if (__tsan_acquire)
