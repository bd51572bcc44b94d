"""The backend for NumPy arrays."""

from types import MappingProxyType

import numpy as np

from gpuscale.backends.base import Backend
from gpuscale.backends.cpu.extrema import extrema
from gpuscale.backends.cpu.lookup import LookupMapper
from gpuscale.backends.cpu.moments import moments
from gpuscale.backends.cpu.norms import RowMapper
from gpuscale.backends.cpu.pointwise import PointwiseMapper
from gpuscale.backends.cpu.power_sums import power_sums
from gpuscale.backends.cpu.selection import quantiles
from gpuscale.backends.cpu.tally import tally
from gpuscale.backends.cpu.tiles import take_rows
from gpuscale.selection.tally import Query, Tally
from gpuscale.summaries import Extrema, Levels, Moments, PowerProbe, PowerSums
from gpuscale.typing import Counts, Floats


class CpuBackend(Backend):
    name = "cpu"
    mappers = MappingProxyType(
        {"pointwise": PointwiseMapper, "lookup": LookupMapper, "row": RowMapper}
    )

    def extrema(self, block: np.ndarray) -> Extrema:
        return extrema(block)

    def moments(self, block: np.ndarray, weights: np.ndarray | None = None) -> Moments:
        return moments(block, weights)

    def power_sums(self, block: np.ndarray, probe: PowerProbe) -> PowerSums:
        return power_sums(block, probe)

    def quantiles(self, block: np.ndarray, levels: Levels, center: Floats | None = None) -> Floats:
        return quantiles(block, levels, center)

    def tally(self, block: np.ndarray, query: Query) -> Tally:
        return tally(block, query)

    def take_rows(self, block: np.ndarray, rows: Counts) -> np.ndarray:
        return take_rows(block, rows)
