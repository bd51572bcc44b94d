"""What all sources that come in parts share. They differ only in how they `reduce`."""

from functools import partial

import numpy as np
from sklearn import get_config

from gpuscale.backends.cpu.sorting import sorted_sample
from gpuscale.backends.cpu.threads import run
from gpuscale.backends.dispatch import backend_for
from gpuscale.selection.driver import Reader, select
from gpuscale.selection.tally import Query, Tally
from gpuscale.sources.base import Part, S, Source
from gpuscale.sources.memory import MemorySource
from gpuscale.sources.survey import Survey, survey_of
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Floats

MARGIN = 5.0
"""A bracket misses less than once in a million, since a miss costs another pass over all rows."""


def merged(*summaries: S | None) -> S | None:
    """The merge of summaries, where None stands for no rows."""
    total = None
    for summary in summaries:
        if summary is not None:
            total = summary if total is None else total.merge(summary)
    return total


def tally_of(query: Query, part: Part) -> Tally:
    return part.backend.tally(part.unweighted_block(), query)


class StreamedSource(Source):
    def __init__(self) -> None:
        self._survey: Survey | None = None

    def _in_memory(self, block: np.ndarray) -> Source:
        """A source of a few rows that are on the host."""
        return MemorySource(Part(backend_for(None), block))

    def _require_repeatable(self) -> None:
        """Where the rows could differ from one pass to the next, make a pass to see that."""

    def _surveyed(self, rows: int | None = None) -> Survey:
        if self._survey is None or rows is not None:
            self._survey = self.reduce(partial(survey_of, rows))
            if self._survey.is_whole:
                # Data that would be refused at full size is refused in a small trial too.
                self._require_repeatable()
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
        budget = int(get_config()["working_memory"] * 2**20) // 4
        reader = Reader(self._tally, survey.extrema.rows, budget, MARGIN, run)
        sample = sorted_sample(survey.sample[:, :, None], center)
        return select(reader, np.arange(len(sample)), sample, levels, center)

    def _tally(self, query: Query) -> Tally:
        return self.reduce(partial(tally_of, query))
