"""The backend for CuPy arrays. Work runs on the array's device, in CuPy's current stream."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuscale.backends.base import Backend, Flags
from gpuscale.backends.cuda import mapping, reduction, selection, statistics
from gpuscale.backends.cuda.kernels import kernel
from gpuscale.backends.cuda.layout import element_strides
from gpuscale.backends.sorted_columns import device_tally
from gpuscale.maps import Map
from gpuscale.selection.tally import Query, Tally
from gpuscale.summaries import Extrema, Levels, Moments, PowerProbe, PowerSums
from gpuscale.typing import Array, Counts, Floats


class _Report(threading.local):
    """Pinned host memory that kernels write their flags to, so reading them needs no copy."""

    @cached_property
    def memory(self) -> tuple[int, memoryview]:
        """Its address and words. Made on first use, since pinning starts the current device."""
        pinned = cupyx.zeros_pinned(2, np.int32)
        return pinned.ctypes.data, memoryview(pinned)


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self) -> None:
        self._report = _Report()

    def extrema(self, block: Array) -> Extrema:
        with block.device:
            return statistics.extrema(block)

    def moments(self, block: Array, weights: Array | None = None) -> Moments:
        with block.device:
            return statistics.moments(block, weights)

    def power_sums(self, block: Array, probe: PowerProbe) -> PowerSums:
        with block.device:
            return statistics.power_sums(block, probe)

    def quantiles(self, block: Array, levels: Levels, center: Floats | None = None) -> Floats:
        with block.device:
            return selection.quantiles(block, levels, center)

    def tally(self, block: Array, query: Query) -> Tally:
        return device_tally(block, query)

    def take_rows(self, block: Array, rows: Counts) -> Array:
        _, features, inner = block.shape
        with block.device as device:
            out = cupy.empty((len(rows), features, 1), block.dtype)
            take = kernel(device.id, "take_rows.cu", "take_rows", np.dtype(f"u{block.itemsize}"))
            chosen = cupy.asarray(rows, np.int64)
            strides = element_strides(block)
            take.spread(out.size, 256, block, features, inner, *strides, chosen, len(rows), out)
        return out

    def apply(self, map: Map, block: Array, out: Array, check: bool = True) -> Flags:
        """Also takes a contiguous (rows, features) block and output."""
        device = block.data.device_id
        if device != cupy.cuda.runtime.getDevice():
            with block.device:
                return self.apply(map, block, out, check)
        if not check:
            mapping.apply(map, block, out, device, 0)
            return Flags.NONE
        return self._flags_of(mapping.apply, map, block, out, device)

    def check(self, map: Map, block: Array) -> None:
        # An in-place transform may take no memory, so extrema are found only to word an error.
        with block.device:
            if self._flags_of(reduction.screen, map, block):
                super().check(map, block)

    def _flags_of(self, launch: Callable[..., None], *arguments: Any) -> Flags:
        address, words = self._report.memory
        words[0] = words[1] = 0
        launch(*arguments, address)
        cupy.cuda.get_current_stream().synchronize()
        raised = words[0] | words[1]
        return Flags(raised) if raised else Flags.NONE
