"""Applies a map to CuPy arrays in one launch, and reads back what the kernel met."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuscale.backends.base import Flags, Mapper
from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.device_table import DeviceTable
from gpuscale.backends.cuda.map_kernels import KERNELS
from gpuscale.maps import Map
from gpuscale.typing import Array


class _Report(threading.local):
    """Pinned host memory that kernels write their flags to, so reading them needs no copy."""

    @cached_property
    def memory(self) -> tuple[int, memoryview]:
        """Its address and words. Made on first use, since pinning starts the current device."""
        pinned = cupyx.zeros_pinned(len(Flags), np.int32)
        return pinned.ctypes.data, memoryview(pinned)


_report = _Report()


class CudaMapper(Mapper):
    def __init__(self, map: Map, source: np.dtype, result: np.dtype, device: int) -> None:
        super().__init__(map, source, result, device)
        with cupy.cuda.Device(device):
            self._table = DeviceTable(table) if (table := map.table()) else None
        addresses = self._table.addresses if self._table else []
        self._kernels = KERNELS[map.family](map, source, result, device, addresses)

    def __call__(self, block: Array, out: Array, check: bool = True, groups: Array = None) -> Flags:
        """A contiguous block may be (rows, features), which spares a small batch two reshapes."""
        return self._run(self._launch, check, block, out, groups)

    def screen(self, block: Array) -> Flags:
        flags = self._run(self._kernels.screen, True, block)
        # Maps are monotonic, so the extremes tell all, unless they have no preimage to tell by.
        unsure = Flags.NO_PREIMAGE in flags or self._kernels.screen_may_miss()
        if unsure and Flags.BAD_INPUT not in flags:
            with block.device:
                flags = self(block, cupy.empty(block.shape, self.result))
        return flags & ~Flags.NO_PREIMAGE

    def _run(self, launch: Callable[..., None], check: bool, *arrays: Array) -> Flags:
        if self.device != cupy.cuda.runtime.getDevice():
            with cupy.cuda.Device(self.device):
                return self._run(launch, check, *arrays)
        stream = cupy.cuda.get_current_stream(self.device)
        if not check:
            if self._table:
                self._table.launch_on(stream, launch, *arrays, 0)
            else:
                launch(*arrays, 0)
            return Flags.NONE
        if self._table:
            self._table.ready_on(stream)
        address, words = _report.memory
        words[0] = words[1] = words[2] = 0
        launch(*arrays, address)
        stream.synchronize()
        raised = words[0] | words[1] | words[2]
        return Flags.BAD_INPUT if words[0] else Flags(raised) if raised else Flags.NONE

    def _launch(self, block: Array, out: Array, groups: Array, report: int) -> None:
        shape: Any = block.shape if block.ndim == 3 else (*block.shape, 1)
        if groups is None and block.flags.c_contiguous and out.flags.c_contiguous:
            aligned = not (block.data.ptr | out.data.ptr) % tuning.PACK_BYTES
            if launch := self._kernels.contiguous(shape, aligned):
                return launch(block, out, None, report)
            block, out = block.reshape(shape), out.reshape(shape)
        return self._kernels.strided(block, out, report, groups)
