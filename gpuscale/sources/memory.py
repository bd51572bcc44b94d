"""Rows that one backend holds whole."""

import math
from typing import Literal

import numpy as np
from sklearn.utils.random import sample_without_replacement

from gpuscale.maps import Map
from gpuscale.sources.base import Op, Part, S, Source, affordable_rows
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Counts, Floats


class MemorySource(Source):
    def __init__(self, part: Part) -> None:
        self.part = part

    @property
    def backend_name(self) -> Literal["cpu", "cuda"]:
        return self.part.backend.name

    def reduce(self, op: Op[S]) -> S:
        return op(self.part)

    def quantiles(self, levels: Levels, center: Floats | None = None) -> Floats:
        return self.part.backend.quantiles(self.part.block, levels, center)

    def check(self, map: Map) -> None:
        self.part.backend.check(map, self.part.block)

    def rows(self) -> int:
        outer, _, inner = self.part.block.shape
        return int(outer * inner)

    def subsample(self, values: int, random: np.random.RandomState) -> Source:
        rows = self.rows()
        if rows <= values:
            return self
        count = self.moments().count
        needed = math.ceil(values * rows / count.min(initial=rows, where=count > 0))
        if needed >= rows:
            return self
        return self._taking(np.sort(sample_without_replacement(rows, needed, random_state=random)))

    def survey(self, rows: int) -> tuple[Extrema, Source]:
        extrema = self.extrema()
        rows = affordable_rows(rows, len(extrema.minimum), extrema.rows)
        if extrema.rows <= rows:
            return extrema, self
        # One row from each stretch: even on sorted rows, and blind to any period.
        edges = np.arange(rows + 1) * extrema.rows // rows
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        return extrema, self._taking(chosen)

    def _taking(self, rows: Counts) -> Source:
        backend = self.part.backend
        return MemorySource(Part(backend, backend.take_rows(self.part.block, rows)))
