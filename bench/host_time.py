"""The host's share of a call on device data: `python -m bench.host_time [--profile CASE]`.

It runs on the tests' emulator, with launches, copies and waits that return at once, so it needs
no GPU and says nothing of one. What is left is the Python of gpuscale and CuPy, to which a real
driver adds its own time for each launch and copy. `--checkout` measures another version.
"""

import argparse
import cProfile
import ctypes
import importlib
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

PROCESSORS = 132
"""As on an H100. The number of partial results, and so of launches, grows with it."""
FEATURES = 64
LARGE_ROWS = 1 << 24
SMALL_ROWS = 256
REPEATS, CALLS = 40, 100


def cupy_on_an_instant_card() -> Any:
    emulator = {
        name: importlib.import_module(f"tests.emulator.{name}")
        for name in ("limits", "interception")
    }
    vars(emulator["limits"])["MULTIPROCESSORS"] = PROCESSORS
    vars(emulator["interception"])["watched"] = dict
    card, driver, memory = (
        importlib.import_module(f"tests.emulator.{name}") for name in ("card", "driver", "memory")
    )
    ones, device_to_host = np.ones(1 << 16), 2
    address = ones.ctypes.data

    def instant(*_: object) -> int:
        return 0

    def copy(target: int, _source: int, size: int, kind: int, *_: object) -> None:
        # No kernel has run, so statistics come back as ones, which raise no alarm.
        if kind == device_to_host:
            ctypes.memmove(target, address, min(size, ones.nbytes))

    driver.DRIVER_FUNCTIONS.update(launchKernel=instant)
    driver.DRIVER_FUNCTIONS.update(occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 3)
    card.RUNTIME_FUNCTIONS.update(streamSynchronize=instant, getDevice=instant)
    memory.RUNTIME_FUNCTIONS.update(memcpy=copy, memcpyAsync=copy)
    compiler = importlib.import_module("tests.emulator.fake_device").compiler

    import cupy

    compiler._Function = cupy.cuda.function.Function  # without the emulator's check of arguments
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    return cupy


def cases(cupy: Any) -> dict[str, Callable[[], object]]:
    import gpuscale as gs

    small = cupy.empty((SMALL_ROWS, FEATURES), np.float32)
    # Nothing reads it, so 4 GB of rows need no memory behind them.
    unread = cupy.cuda.UnownedMemory(small.data.ptr, LARGE_ROWS * FEATURES * 4, small, 0)
    large = cupy.ndarray((LARGE_ROWS, FEATURES), np.float32, cupy.cuda.MemoryPointer(unread, 0))
    standard, min_max = gs.StandardScaler(), gs.MinMaxScaler()
    fitted = gs.StandardScaler().fit(small)
    return {
        "standard-fit-4GB": lambda: standard.fit(large),
        "min-max-fit-4GB": lambda: min_max.fit(large),
        "standard-transform-256x64": lambda: fitted.transform(small),
        "standard-fit-transform-256x64": lambda: standard.fit_transform(small),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", help="the folder that holds the gpuscale to measure")
    parser.add_argument("--profile", metavar="CASE", help="print a profile of one case instead")
    arguments = parser.parse_args()
    cupy = cupy_on_an_instant_card()
    if arguments.checkout:
        sys.path.insert(0, arguments.checkout)
    calls = cases(cupy)
    if arguments.profile:
        call = calls[arguments.profile]
        call()
        with cProfile.Profile() as profile:
            timeit.timeit(call, number=1000)
        profile.print_stats("cumulative")
        return
    for name, call in calls.items():
        call()
        best = min(timeit.repeat(call, repeat=REPEATS, number=CALLS)) / CALLS
        print(f"{name:32}{best * 1e6:8.1f} microseconds")


if __name__ == "__main__":
    main()
