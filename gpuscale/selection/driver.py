"""Exact quantiles of rows that are read in passes, in bounded memory.

A sample says roughly where each level lies. If a bracket about each holds few enough values, one
pass collects them, and its counts say which of them has the level's rank. Otherwise, or where a
bracket missed, passes only count: each leaves a level in a narrower cell, or settles it if the
cell holds one tied value, until the open cells are small enough to collect. The sample decides
only how many passes this takes, never the answer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuscale.errors import data_changed
from gpuscale.selection import edges as lay
from gpuscale.selection.ordering import count_up_to
from gpuscale.selection.tally import Query, Tally
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Counts, Floats

MANY_LEVELS = 16
"""From here on edges cost more than a pass does, so the cutting is spread over two passes."""
FEWEST_CUTS = 8
FREE_EDGES = 1 << 14
"""This many edges cost nothing beside a pass, and leave less to collect."""
EDGE_BYTES = 128
"""What an edge takes, with its tallies and their temporaries."""
LEVEL_BYTES = 1536
"""The least that one level of one column takes, with its edges and collected values."""
COLLECTED_COPIES = 3
"""A collected value takes up to this many times its own size, with its owner and while sorted."""


@dataclass(frozen=True)
class Reader:
    """The rows, as selection sees them."""

    tally: Callable[[Query], Tally]
    """Makes one pass."""
    rows: int
    budget: int
    """Bytes for edges and collected values."""
    margin: float | None
    """Standard errors from a level to the ends of its bracket; None to always count first."""
    each: Callable[[Callable[[int], None], Sequence[int]], Any]
    """Calls a function on every item, in threads."""


def bracketed(levels: Levels) -> Floats:
    """The levels that need a bracket. Every pass finds the extremes without one."""
    shares = np.unique(levels.numerators / levels.denominator)
    return shares[(shares > 0) & (shares < 1)]


def bracket_share(levels: Levels, sampled: int, margin: float) -> float:
    """The share of the values that brackets are expected to hold, from a sample of that size."""
    return float(2 * lay.bracket_reach(bracketed(levels), sampled, margin).sum() / sampled)


def select(
    reader: Reader, features: Counts, sample: np.ndarray, levels: Levels, center: Floats | None
) -> Floats:
    """The (levels, features) quantiles of x, or of |x - center|, in the given columns.

    `sample` holds some of those values of each column, as a sorted row with NaN last.
    """
    selection = _Selection(reader, features, levels, center, sample.dtype)
    shares = bracketed(levels)
    values, sampled, margin = reader.rows * len(features), sample.shape[1], reader.margin
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        if margin and values * bracket_share(levels, sampled, margin) <= selection.most_collected:
            selection.make_pass(lay.brackets(sample, shares, margin))
        else:
            under_grids = values * len(shares) * float(lay.grid_width(shares, sampled))
            cuts = selection.cuts(under_grids, passes=2 if len(shares) >= MANY_LEVELS else 1)
            selection.make_pass(lay.grid(sample, shares, cuts))
        while (open_values := selection.size.sum()) > selection.most_collected:
            low, high = selection.open_cells()
            selection.make_pass(lay.subdivision(low, high, selection.cuts(open_values)))
        if open_values:
            low, high = selection.open_cells()
            selection.make_pass(np.dstack([lay.just_below(low), high]))
    if selection.size.any():
        raise data_changed("the values differ")
    lower, upper = selection.bounds.astype(np.float64)
    return np.ascontiguousarray(interpolate(lower, upper, selection.fraction).T)


class _Selection:
    """Arrays end in (features, levels).

    The two values on either side of an open level are among the `size` values within its two
    `bounds`. A settled level has size 0, and its bounds are those two values.
    """

    def __init__(
        self, reader: Reader, features: Counts, levels: Levels, center: Floats | None, dtype: Any
    ) -> None:
        self.reader, self.features, self.levels, self.center = reader, features, levels, center
        shape = len(features), len(levels.numerators)
        self.bounds, self.fraction = np.empty((2, *shape), dtype), np.empty(shape)
        self.size = np.full(shape, reader.rows)
        affordable = reader.budget // (COLLECTED_COPIES * dtype.itemsize)
        self.most_collected = max(affordable, 4 * FEWEST_CUTS * self.size.size)

    def cuts(self, values: float, passes: int = 1) -> int:
        """How finely to cut, for `passes` counts to leave few enough of `values` to collect."""
        # A level falls in a full cell more often than in a sparse one: twice the mean, doubled.
        needed = 4 * values / self.most_collected
        wanted = max(needed ** (1 / passes), FREE_EDGES / self.size.size)
        affordable = self.reader.budget / EDGE_BYTES / self.size.size
        return math.ceil(max(min(wanted, affordable), FEWEST_CUTS))

    def open_cells(self) -> np.ndarray:
        """The bounds in the columns that have an open level; -inf for a settled level."""
        return np.where(self.size > 0, self.bounds, -np.inf)[:, self.size.any(axis=1)]

    def make_pass(self, edges: np.ndarray) -> None:
        """Settle each open level, or move it into the cell that holds it.

        Edges of shape (features, edges) are only counted. Of (features, brackets, edges), the
        values in each bracket are collected as well.
        """
        read, bracket_edges = self.size.any(axis=1), edges.shape[2] if edges.ndim == 3 else 0
        edges = edges.reshape(len(edges), -1)
        infinity = np.full((len(edges), 1), np.inf, edges.dtype)
        # Where brackets overlap, the later one starts at the end of the earlier. NaN is dropped.
        edges = np.fmax.accumulate(np.hstack([-infinity, edges, infinity]), axis=1)
        center = None if self.center is None else self.center[read]
        query = Query(self.features[read], center, edges, bracket_edges)
        tally = self.reader.tally(query)

        present = tally.count[:, -1:]
        rank, fraction = (each.T for each in self.levels.ranks(present[:, 0]))
        ranks = np.array([rank, rank + (fraction > 0)])
        cell = np.array([count_up_to(np, tally.count, each) for each in ranks])
        cell = cell.clip(1, edges.shape[1] - 1)
        start, stop = _at(tally.count, cell - 1), _at(tally.count, cell)
        least, greatest = _at(tally.above, cell - 1), _at(tally.below, cell)

        found = np.where(least == greatest, least, np.nan)
        if bracket_edges:
            found = np.fmin(found, self._look_up(tally, query.collected_cells, cell, ranks - start))
        else:
            found = np.where(ranks == start, least, np.where(ranks == stop - 1, greatest, found))
        found = np.where(ranks == 0, tally.above[:, :1], found)
        found = np.where(ranks == present - 1, tally.below[:, -1:], found)
        is_open = np.isnan(found).any(axis=0) & (present > 0)
        bounds = np.where(is_open, [least[0], greatest[1]], np.where(present > 0, found, np.nan))

        was_open = self.size[read] > 0
        self.bounds[:, read] = np.where(was_open, bounds, self.bounds[:, read])
        self.size[read], self.fraction[read] = (was_open & is_open) * (stop[1] - start[0]), fraction

    def _look_up(self, tally: Tally, cells: Counts, cell: Counts, offset: Counts) -> np.ndarray:
        """The value at each offset within its cell, or NaN if that cell was not collected."""
        columns = len(tally.count)
        sizes = np.zeros_like(tally.count)
        sizes[:, cells] = tally.count[:, cells] - tally.count[:, cells - 1]
        index, was_collected = _at(sizes.cumsum(axis=1), cell - 1) + offset, _at(sizes, cell) > 0
        found = np.full(cell.shape, np.nan, self.bounds.dtype)
        pieces = [(piece.values.data, piece.starts(columns)) for piece in tally.collected]

        def look_up(k: int) -> None:
            # `np.concatenate` would release the GIL, and wait for it again, for every short piece.
            joined = bytearray().join([data[starts[k] : starts[k + 1]] for data, starts in pieces])
            values = np.frombuffer(joined, found.dtype)
            values.sort()
            found[:, k][was_collected[:, k]] = values[index[:, k][was_collected[:, k]]]

        self.reader.each(look_up, np.flatnonzero(was_collected.any(axis=(0, 2))).tolist())
        return found


def _at(table: np.ndarray, index: Counts) -> np.ndarray:
    """Each feature's entries, for an index that ends in (features, levels)."""
    return table[np.arange(len(table))[:, None], index]
