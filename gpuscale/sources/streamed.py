"""What all sources that come in parts share; they differ only in how they visit the parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeAlias

import numpy as np

from gpuscale.backends.dispatch import backend_for
from gpuscale.errors import data_changed
from gpuscale.sources.base import Op, Part, S, Source
from gpuscale.sources.fingerprint import MODULUS, Checksum
from gpuscale.sources.memory import MemorySource
from gpuscale.sources.pieces import row_count
from gpuscale.sources.selection import select
from gpuscale.sources.survey import Survey, survey_of
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Floats

Visitor: TypeAlias = Callable[[Op[Any]], Any]
"""Makes one pass: the merged summaries of all parts, or None if there are no rows."""


@dataclass(frozen=True)
class Visit(Generic[S]):
    """A summary, and which rows it is of."""

    summary: S
    rows: int
    fingerprint: int
    on_gpu: bool

    def merge(self, other: "Visit[S]") -> "Visit[S]":
        return Visit(
            self.summary.merge(other.summary),
            self.rows + other.rows,
            (self.fingerprint + other.fingerprint) % MODULUS,
            self.on_gpu or other.on_gpu,
        )


def merged(*summaries: S | None) -> S | None:
    """The merge of summaries, where None stands for no rows."""
    total = None
    for summary in summaries:
        if summary is not None:
            total = summary if total is None else total.merge(summary)
    return total


def _visit_of(op: Op[S], checksum: Checksum | None, part: Part) -> Visit[S]:
    block = part.block
    mark = checksum(block) if checksum else 0
    return Visit(op(part), row_count(block), mark, part.backend.name == "cuda")


class StreamedSource(Source):
    """With a `checksum`, every pass is held to the values of the first, not just to its size."""

    def __init__(self, visitor: Visitor, checksum: Checksum | None = None) -> None:
        self._visitor, self._checksum = visitor, checksum
        self._first: Visit[Any] | None = None
        self._survey: Survey | None = None

    def _in_memory(self, block: np.ndarray) -> Source:
        """A source of a few rows that are on the host."""
        return MemorySource(Part(backend_for(None), block))

    @property
    def backend_name(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self._first and self._first.on_gpu else "cpu"

    def reduce(self, op: Op[S]) -> S:
        visit: Visit[S] | None = self._visitor(partial(_visit_of, op, self._checksum))
        first, rows = self._first, visit.rows if visit else 0
        if first and rows != first.rows:
            raise data_changed(f"{first.rows} rows, then {rows}")
        if visit is None:
            raise ValueError("Found data with 0 sample(s) while a minimum of 1 is required.")
        if first and visit.fingerprint != first.fingerprint:
            raise data_changed("the values differ")
        self._first = first or visit
        return visit.summary

    def _surveyed(self, rows: int | None = None) -> Survey:
        if self._survey is None or rows is not None:
            self._survey = self.reduce(partial(survey_of, rows))
            if self._checksum and self._survey.is_whole:
                # Data that would be refused at full size is refused in a small trial too.
                super().extrema()
        return self._survey

    def rows(self) -> int:
        return self._surveyed().extrema.rows

    def extrema(self) -> Extrema:
        return self._survey.extrema if self._survey else super().extrema()

    def survey(self, rows: int) -> tuple[Extrema, Source]:
        survey = self._surveyed(rows)
        return survey.extrema, self._in_memory(survey.sample[:, :, None])

    def quantiles(self, levels: Levels, center: Floats | None = None) -> Floats:
        survey = self._surveyed()
        if survey.is_whole:
            return self._in_memory(survey.sample[:, :, None]).quantiles(levels, center)
        return select(self, survey, levels, center)
