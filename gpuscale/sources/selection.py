"""Exact quantiles of rows that can only be read in passes, in bounded memory.

A sample says roughly where each level lies. A counting pass over edges laid there leaves each
level in one narrow cell, or settles it if the cell holds one tied value. Open cells are cut and
counted again until they fit in memory, and a last pass collects them. The sample decides only how
many passes this takes, never the answer.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn import get_config

from gpuscale.backends.cpu.threads import run
from gpuscale.backends.cpu.tiles import spans
from gpuscale.errors import data_changed
from gpuscale.sources.base import Source
from gpuscale.sources.cells import count_up_to, from_keys, haul_of, tally_of, to_keys
from gpuscale.sources.pieces import CACHED_VALUES
from gpuscale.sources.survey import Survey
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Floats

MANY_LEVELS = 16
"""From here on edges cost more than a pass does, so the cutting is spread over two passes."""

FEWEST_CUTS = 8
FREE_EDGES = 1 << 14
"""This many edges cost nothing beside a pass, and leave less to collect."""


def select(source: Source, survey: Survey, levels: Levels, center: Floats | None) -> Floats:
    """The (levels, features) quantiles of x, or of |x - center|."""
    selection = _Selection(source, survey, levels, center)
    selection.count(selection.edges_from_sample())
    while selection.size.sum() > selection.most_collected:
        selection.count(selection.edges_in_cells())
    if selection.size.any():
        selection.collect()
    lower, upper = from_keys(selection.low), from_keys(selection.high)
    quantiles = interpolate(lower, upper, selection.fraction)
    return np.ascontiguousarray(np.where(selection.empty, np.nan, quantiles).T)


class _Selection:
    """Arrays are (features, levels).

    An open level's two neighbouring values are among the `size` keys from `low` to `high`, the
    lower one at `offset`. A settled level has size 0, and `low` and `high` are those two values.
    """

    offset: np.ndarray
    fraction: Floats
    empty: np.ndarray

    def __init__(self, source: Source, survey: Survey, levels: Levels, center: Floats | None):
        self.source, self.levels, self.center = source, levels, center
        self.rows = survey.extrema.rows
        with np.errstate(over="ignore"):
            sample = survey.sample if center is None else np.abs(survey.sample - center)
        self.sample = np.sort(np.ascontiguousarray(sample.T))
        self.ends = to_keys(np.array([-np.inf, np.inf], sample.dtype))
        self.shape = len(self.sample), len(levels.numerators)
        self.targets = self.shape[0] * self.shape[1]
        self.low, self.high = (np.full(self.shape, end) for end in self.ends)
        self.size = np.full(self.shape, self.rows)
        budget = int(get_config()["working_memory"] * 2**20) // 4
        self.most_cuts = max(budget // 128 // self.targets, FEWEST_CUTS)
        self.most_collected = max(budget // 64, 4 * FEWEST_CUTS * self.targets)

    def cuts(self, values: float, passes: int) -> int:
        """How finely to cut, for `passes` counts to leave few enough of `values` to collect."""
        # A level falls in a full cell more often than in a sparse one: twice the mean, doubled.
        needed = 4 * values / self.most_collected
        cuts = needed ** (1 / passes) if needed > FEWEST_CUTS else needed
        cuts = max(cuts, FEWEST_CUTS, FREE_EDGES / self.targets)
        return int(min(np.ceil(cuts), self.most_cuts))

    def edges_from_sample(self) -> np.ndarray:
        """Edges at even steps of the sample's distribution, about each level."""
        last = np.maximum((~np.isnan(self.sample)).sum(axis=1, keepdims=True) - 1, 0)
        # Six standard errors either way, or up to the next level's edges.
        width = np.minimum(6 / np.sqrt(last + 1), 1 / max(self.shape[1] - 1, 1))
        passes = 2 if self.shape[1] >= MANY_LEVELS else 1
        cuts = self.cuts(self.rows * self.targets * float(width.min()), passes)
        shares = self.levels.numerators.repeat(cuts) / self.levels.denominator
        steps = np.tile(np.linspace(-0.5, 0.5, cuts), self.shape[1])

        def edges_of(columns: slice) -> np.ndarray:
            position = (shares + width[columns] * steps).clip(0, 1) * last[columns]
            rank = position.astype(np.int64)
            lower, upper = (
                np.take_along_axis(self.sample[columns], index, 1).astype(np.float64)
                for index in (rank, np.minimum(rank + 1, last[columns]))
            )
            return self.keys_of(interpolate(lower, upper, position - rank))

        edges = self.in_groups(edges_of, cuts)
        edges.sort()
        # A repeated edge is a tied value: an edge just below gives it a cell to itself.
        edges[:, :-1] -= edges[:, :-1] == edges[:, 1:]
        return edges

    def edges_in_cells(self) -> np.ndarray:
        """Edges at even steps across each cell."""
        cuts = self.cuts(self.size.sum(), 1)
        steps = np.linspace(0, 1, cuts)[:-1]

        def edges_of(columns: slice) -> np.ndarray:
            low, high = self.low[columns, :, None], self.high[columns, :, None]
            even = self.keys_of(interpolate(from_keys(low), from_keys(high), steps))
            # Halving the keys as well ends the search however many magnitudes a cell spans.
            halfway = (low >> 1) + (high >> 1)
            return np.dstack([low - 1, even, halfway, high - 1, high]).reshape(len(low), -1)

        return self.in_groups(edges_of, cuts)

    def in_groups(self, edges_of: Callable[[slice], np.ndarray], cuts: int) -> np.ndarray:
        """A few columns at a time, since the temporaries are many times the edges."""
        features, levels = self.shape
        groups = spans(features, max(CACHED_VALUES // (levels * cuts), 1))
        return np.concatenate(run(edges_of, groups))

    def keys_of(self, values: Floats) -> np.ndarray:
        return to_keys(values.astype(self.sample.dtype))

    def count(self, edges: np.ndarray) -> None:
        """One pass: move every open level into the cell between two edges that holds it."""
        edges = np.hstack([edges.clip(*self.ends), np.tile(self.ends, (len(edges), 1))])
        edges.sort()
        tally = self.source.reduce(partial(tally_of, edges, self.center))
        # Keys up to the first edge and beyond the last are NaN.
        count = tally.count - tally.count[:, :1]
        rank, fraction = self.levels.ranks(count[:, -1])
        rank, self.fraction, self.empty = rank.T, fraction.T, count[:, -1:] == 0
        end = count_up_to(count, rank).clip(1, edges.shape[1] - 1)
        at = partial(np.take_along_axis, axis=1)
        offset = rank - at(count, end - 1)
        size = at(count, end) - at(count, end - 1)
        least, greatest = at(tally.above, end - 1), at(tally.below, end)

        is_last = offset == size - 1
        is_first = (offset == 0) & (self.fraction == 0)
        settled = is_last | is_first | (least == greatest) | self.empty
        was_open = self.size > 0
        np.copyto(self.low, np.where(is_last, greatest, least), where=was_open)
        np.copyto(self.high, np.where(is_last, at(tally.above, end), greatest), where=was_open)
        self.size, self.offset = np.where(was_open & ~settled, size, 0), offset

    def collect(self) -> None:
        """One pass: fetch the open cells, which settles every level."""
        is_open = self.size > 0
        bounds = np.stack([np.where(is_open, self.low - 1, self.high), self.high], axis=-1)
        haul = self.source.reduce(partial(haul_of, bounds.reshape(len(bounds), -1), self.center))
        if not np.array_equal(np.bincount(haul.cells, minlength=self.targets), self.size.ravel()):
            raise data_changed("the values differ")
        keys = haul.keys[np.lexsort((haul.keys, haul.cells))]
        lower = (np.cumsum(self.size).reshape(self.shape) - self.size + self.offset)[is_open]
        self.low[is_open], self.high[is_open] = keys[lower], keys[lower + 1]
