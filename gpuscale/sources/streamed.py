"""What all sources that come in parts share; they differ only in how they visit the parts."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal

import numpy as np

from gpuscale.backends.cpu.backend import CpuBackend
from gpuscale.sources.base import Op, Part, S, Source
from gpuscale.sources.fingerprint import MODULUS, fingerprint
from gpuscale.sources.memory import MemorySource
from gpuscale.sources.pieces import row_count
from gpuscale.sources.selection import select
from gpuscale.sources.survey import Survey, survey_of
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Floats

CHANGED = (
    "The data changed between the passes of this fit: {}. Every pass must give the same rows, in "
    "any order. Turn off random augmentation, and drop_last if the rows are shuffled; a function "
    "must return a new iterator each time."
)


@dataclass(frozen=True)
class Visit(Generic[S]):
    """A summary, and which rows it is of."""

    summary: S
    rows: int
    features: int
    fingerprint: int
    on_gpu: bool

    def merge(self, other: "Visit[S]") -> "Visit[S]":
        if other.features != self.features:
            raise ValueError(
                f"Some rows have {self.features} features and others have {other.features}."
            )
        return Visit(
            self.summary.merge(other.summary),
            self.rows + other.rows,
            self.features,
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


def _visit_of(op: Op[S], may_change: bool, part: Part) -> Visit[S]:
    block = part.block
    mark = fingerprint(block) if may_change else 0
    return Visit(op(part), row_count(block), block.shape[1], mark, part.backend.name == "cuda")


class StreamedSource(Source):
    """With `may_change`, every pass is held to the values of the first, not just to its size."""

    def __init__(self, may_change: bool = False) -> None:
        self._may_change = may_change
        self._first: Visit[Any] | None = None
        self._survey: Survey | None = None

    @abstractmethod
    def _visit(self, op: Op[S]) -> S | None:
        """The merged summaries of all parts, or None if there are no rows."""

    def _in_memory(self, block: np.ndarray) -> Source:
        """A source of a few rows that are on the host."""
        return MemorySource(Part(CpuBackend(), block))

    @property
    def backend_name(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self._first and self._first.on_gpu else "cpu"

    def reduce(self, op: Op[S]) -> S:
        visit, first = self._visit(partial(_visit_of, op, self._may_change)), self._first
        rows = visit.rows if visit else 0
        if first and rows != first.rows:
            raise ValueError(CHANGED.format(f"{first.rows} rows, then {rows}"))
        if visit is None:
            raise ValueError("Found data with 0 sample(s) while a minimum of 1 is required.")
        if first and visit.fingerprint != first.fingerprint:
            raise ValueError(CHANGED.format("the values differ"))
        self._first = first or visit
        return visit.summary

    def extrema(self) -> Extrema:
        return self._survey.extrema if self._survey else super().extrema()

    def survey(self, rows: int) -> tuple[Extrema, Source]:
        survey = self._survey
        if survey is None or len(survey.sample) < min(rows, survey.extrema.rows):
            survey = self._survey = self.reduce(partial(survey_of, rows))
        return survey.extrema, self._in_memory(survey.sample[:rows, :, None])

    def quantiles(self, levels: Levels, center: Floats | None = None) -> Floats:
        survey = self._survey = self._survey or self.reduce(partial(survey_of, None))
        if len(survey.sample) == survey.extrema.rows:
            return self._in_memory(survey.sample[:, :, None]).quantiles(levels, center)
        return select(self, survey, levels, center)
