"""The backend for CuPy arrays. Work runs on the array's device, in CuPy's current stream."""

import cupy
import numpy as np

from gpuscale.backends.base import Backend, Flags
from gpuscale.backends.cuda import selection, statistics
from gpuscale.backends.cuda.kernels import kernel
from gpuscale.backends.cuda.layout import element_strides
from gpuscale.backends.cuda.map_kernels import KERNELS
from gpuscale.backends.cuda.mapping import CudaMapper
from gpuscale.backends.cuda.tally import tally
from gpuscale.maps import Map
from gpuscale.selection.tally import Query, Tally
from gpuscale.summaries import Extrema, Levels, Moments, PowerProbe, PowerSums
from gpuscale.typing import Array, Counts, Floats


class CudaBackend(Backend):
    name = "cuda"
    mappers = dict.fromkeys(KERNELS, CudaMapper)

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
        with block.device:
            return tally(block, query)

    def take_rows(self, block: Array, rows: Counts) -> Array:
        _, features, inner = block.shape
        with block.device as device:
            out = cupy.empty((len(rows), features, 1), block.dtype)
            take = kernel(device.id, "take_rows.cu", "take_rows", np.dtype(f"u{block.itemsize}"))
            chosen = cupy.asarray(rows, np.int64)
            strides = element_strides(block)
            take.spread(out.size, 256, block, features, inner, *strides, chosen, len(rows), out)
        return out

    def check(self, map: Map, block: Array) -> None:
        # An in-place transform may take no memory, so extrema are found only to word an error.
        if Flags.BAD_INPUT in self.screen(map, block):
            super().check(map, block)
