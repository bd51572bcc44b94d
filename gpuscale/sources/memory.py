"""Rows that one backend holds whole."""

from typing import Literal

import numpy as np

from gpuscale.sources.base import Op, Part, S, Source
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Floats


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

    def survey(self, rows: int) -> tuple[Extrema, Source]:
        extrema = self.extrema()
        if extrema.rows <= rows:
            return extrema, self
        # One row from each stretch: even on sorted rows, and blind to any period.
        edges = np.arange(rows + 1) * extrema.rows // rows
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        backend = self.part.backend
        return extrema, MemorySource(Part(backend, backend.take_rows(self.part.block, chosen)))
