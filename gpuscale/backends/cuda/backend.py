"""The backend for CuPy arrays. Work runs on the array's device, in CuPy's current stream."""

from gpuscale.backends.base import Backend, Flags
from gpuscale.backends.cuda import selection, statistics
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
        with block.device:
            return statistics.take_rows(block, rows)

    def check(self, map: Map, block: Array) -> None:
        # An in-place transform may take no memory, so extrema are found only to word an error.
        if Flags.BAD_INPUT in self.screen(map, block):
            super().check(map, block)
