"""Wall-clock time, peak memory and the copy floor."""

import statistics
import tracemalloc
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from bench.data import Input

Call = Callable[[], Any]


def waiting(call: Call, source: Input) -> Call:
    """The call, followed by a wait for all work on the input's GPU."""
    if source.memory == "host":
        return call
    synchronize = source.xp.cuda.runtime.deviceSynchronize
    synchronize()
    return lambda: (call(), synchronize())


def median_seconds(call: Call, duration: float) -> float:
    """Repeat for `duration` seconds, and nine times unless that takes five times as long.

    The first calls that fill a large array pay more for their pages than later ones do.
    """
    times: list[float] = []
    spent = 0.0
    while not times or spent < (duration if len(times) >= 9 else 5 * duration):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
        spent += times[-1]
    return statistics.median(times)


def copy_seconds(array: Any, source: Input, duration: float) -> float:
    """A plain copy into a buffer that is ready. On a GPU, `array.copy()` would be a kernel."""
    target = source.xp.empty_like(array)
    if source.memory == "host":
        copy = partial(np.copyto, target, array)
    else:
        copy = partial(target.data.copy_from_device_async, array.data, array.nbytes)
    copy()
    return median_seconds(waiting(copy, source), duration)


def with_memory(call: Call, source: Input) -> tuple[Any, dict[str, int]]:
    """The call's result, the most bytes that it held at once, and the bytes that it kept."""
    if source.container not in ("array", "csr"):  # Their allocators cannot be watched.
        return call(), {}
    watch = _watch_host if source.memory == "host" else partial(_watch_device, source.xp)
    result, kept, peak = watch(call)
    return result, {"peak_bytes": peak, "kept_bytes": kept}


def _watch_host(call: Call) -> tuple[Any, int, int]:
    tracemalloc.start()
    try:
        return call(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def _watch_device(cupy: Any, call: Call) -> tuple[Any, int, int]:
    held: dict[int, int] = {}
    totals = [0]

    class Watcher(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            held[mem_ptr] = mem_size
            totals.append(sum(held.values()))

        def free_postprocess(self, *, mem_ptr: int, **_: int) -> None:
            held.pop(mem_ptr, None)

    with Watcher():
        return call(), sum(held.values()), max(totals)
