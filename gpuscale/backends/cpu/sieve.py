"""Quantiles of long columns without sorting them.

A sample brackets each level. One pass counts the values up to each bracket and collects those
strictly inside, and only these are sorted. The counts show whether a bracket held its ranks;
a column where one did not is done again with wider brackets, so the answer is always exact.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuscale.backends.cpu.extrema import extrema
from gpuscale.backends.cpu.sorting import ranked_dtype, visit_sorted
from gpuscale.backends.cpu.threads import run
from gpuscale.backends.cpu.tiles import (
    LARGE,
    Strip,
    merge_strips,
    run_strips,
    spans,
    strips,
    take_rows,
)
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Counts, Floats

MARGIN = 3.5
"""Standard errors of the sample's rank on each side of a level."""


def sample_size(rows: int) -> int:
    """A larger sample narrows the brackets; this balances the two sorts."""
    return min(rows, int(1.5 * rows ** (2 / 3)))


class Catch(NamedTuple):
    """What one strip held."""

    counts: np.ndarray
    """NaN, infinity, then for each bracket: up to its low end; with ties, also below its low
    end and up to its high end."""
    values: np.ndarray
    """The values inside any bracket, feature by feature."""
    edges: list[int]


def _positions(mask: np.ndarray, share: float) -> np.ndarray:
    """`np.flatnonzero` for a mask of which about `share` is set."""
    # Below a tenth NumPy jumps from hit to hit, at 20 ns each; padding keeps it branch-free.
    padding = mask.size // 8 if 0.03 < share < 0.12 else 0
    found = np.concatenate([mask.ravel(), np.ones(padding, bool)]).nonzero()[0]
    return found[: len(found) - padding]


@dataclass(frozen=True)
class Sieve:
    """One pass over an arranged block."""

    block: np.ndarray
    center: Floats | None
    low: np.ndarray
    """(brackets, features), as is `high`."""
    high: np.ndarray
    share: float
    """The share of the values that is expected inside the brackets."""
    tied: bool
    """Whether to count the values on the brackets' ends, where ties can put a rank."""

    def catch(self, strip: Strip) -> Catch:
        low, high = strip.spread(np.array([self.low, self.high]))[:, :, None]
        center = None if self.center is None else strip.spread(self.center)
        width = strip.features.stop - strip.features.start
        numbers = strip.lay_out(np.arange(width, dtype=np.min_scalar_type(width)))
        lanes: Any = 0
        odd: Any = 0
        values, owners = [], []
        for tile in strip.tiles(self.block):
            x = tile.astype(low.dtype, order="C", copy=center is not None)
            if not np.isfinite(x).all():
                odd += strip.count(np.array([np.isnan(x), np.isinf(x)]))
            if center is not None:
                x -= center
                np.abs(x, out=x)
            reached, inside = x <= low, x < high
            counted = np.concatenate([reached, x < low, x <= high]) if self.tied else reached
            lanes += strip.count(counted)
            np.greater(inside, reached, out=inside)
            found = _positions(inside.any(axis=0), self.share)
            values.append(x.take(found))
            if width > 1:
                owners.append(np.broadcast_to(numbers, x.shape).take(found))
        lanes = np.concatenate([np.broadcast_to(odd, (2, *lanes.shape[1:])), lanes])
        counts, caught = strip.finish(np.add, lanes.astype(np.int64)), np.concatenate(values)
        if width == 1:
            return Catch(counts, caught, [0, len(caught)])
        owner = np.concatenate(owners)
        order = owner.argsort(kind="stable")
        edges = owner.searchsorted(np.arange(width + 1, dtype=owner.dtype), sorter=order)
        return Catch(counts, caught.take(order), edges.tolist())

    def select(self, levels: Levels, bracket: Counts) -> tuple[Floats, np.ndarray]:
        """The quantiles, given each level's bracket, and the columns where a bracket missed."""
        catches = run_strips(self.catch, self.block, LARGE)
        counts = merge_strips([catch.counts for catch in catches], self.block, LARGE)
        if counts[1].any():
            extrema(self.block)  # Raises for the first column with infinity.
        pieces = defaultdict(list)
        for strip, (_, values, edges) in zip(strips(self.block.shape, LARGE), catches, strict=True):
            for k in range(len(edges) - 1):
                pieces[strip.features.start + k].append(values[edges[k] : edges[k + 1]])

        present = self.block.shape[0] * self.block.shape[2] - counts[0]
        rank, fraction = levels.ranks(present)
        ranks = np.array([rank, rank + (fraction > 0)])
        low, high = self.low[bracket], self.high[bracket]
        reached, *ends = counts[2:].reshape(-1, *self.low.shape)[:, bracket]
        offsets = ranks - reached
        found, caught = np.full(ranks.shape, np.nan), np.zeros(ranks.shape, bool)

        def look_up(column: int) -> None:
            values = np.concatenate(pieces[column])
            values.sort()
            first = values.searchsorted(low[:, column], side="right")
            index = first + offsets[..., column]
            inside = (index >= first) & (index < values.searchsorted(high[:, column]))
            found[..., column][inside], caught[..., column] = values[index[inside]], inside

        run(look_up, range(self.block.shape[1]))
        if self.tied:
            below_low, up_to_high = ends
            found = np.where(caught, found, np.where(offsets < 0, low, high))
            caught = (ranks >= below_low) & (ranks < up_to_high)
        quantiles = np.where(present > 0, interpolate(found[0], found[1], fraction), np.nan)
        return quantiles, ~caught.all(axis=(0, 1)) & (present > 0)


def _reach(level: Floats, count: Counts | int, margin: float) -> Floats:
    """How far from a level's place in a sample of that size its bracket ends."""
    return margin * np.sqrt(count * level * (1 - level)) + 2


def bracket_levels(levels: Levels, rows: int, most: float) -> tuple[Counts, Floats]:
    """Each level's bracket, and each bracket's share of the rows: neighbours join up to `most`."""
    level, size = levels.numerators / levels.denominator, sample_size(rows)
    reach = _reach(level, size, MARGIN) / size
    bracket, extents = [], [[0.0, -1.0]]
    for start, stop in zip((level - reach).clip(0, 1), (level + reach).clip(0, 1), strict=True):
        if start > extents[-1][1] or stop - extents[-1][0] > most:
            extents.append([start, stop])
        extents[-1][1] = stop
        bracket.append(len(extents) - 2)
    return np.array(bracket), np.diff(extents[1:]).ravel()


def _sample_ends(
    block: np.ndarray, center: Floats | None, level: Floats, margin: float, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    """(2, levels, features) sampled values on either side of each level, and which are tied."""
    rows, features = block.shape[0] * block.shape[2], block.shape[1]
    # One row from each stretch: even on sorted rows, and blind to any period.
    edges = np.arange(sample_size(rows) + 1) * rows // sample_size(rows)
    sample = take_rows(block, np.random.default_rng(0).integers(edges[:-1], edges[1:]))
    ends = np.empty((2, len(level), features), ranked_dtype(block, center))
    tied = np.empty(ends.shape, bool)
    outwards, level = np.array([-1, 1])[:, None, None], level[:, None]

    def pick(features: slice, columns: np.ndarray, count: Counts) -> None:
        place = (level * count + outwards * _reach(level, count, margin)).astype(np.int64)
        each, last = np.arange(len(columns)), columns.shape[1] - 1
        end, further_in = (columns[each, k.clip(0, last)] for k in (place, place - 4 * outwards))
        sampled = (place > 0) & (place < count)
        ends[..., features] = np.where(sampled, end, outwards * np.inf)
        tied[..., features] = sampled & (end == further_in)

    visit_sorted(pick, sample, center, budget)
    return ends, tied


def sieve_quantiles(
    block: np.ndarray, levels: Levels, center: Floats | None, budget: int, margin: float = MARGIN
) -> Floats:
    """For an arranged block: as many passes as it takes to hold only `budget` bytes."""
    # The values are held twice while a column's pieces are joined.
    most = budget / (2 * block.size * ranked_dtype(block, center).itemsize)
    bracket, shares = bracket_levels(levels, block.shape[0] * block.shape[2], most)
    ends, tied = _sample_ends(block, center, levels.numerators / levels.denominator, margin, budget)
    starts = np.flatnonzero(np.diff(bracket, prepend=-1))
    low, high = np.minimum.reduceat(ends[0], starts), np.maximum.reduceat(ends[1], starts)
    count_ends = bool(tied.any()) or margin > MARGIN

    result = np.empty(ends.shape[1:])
    for some in spans(len(shares), int(most / shares.max())):
        chosen = (bracket >= some.start) & (bracket < some.stop)
        part = replace(levels, numerators=levels.numerators[chosen])
        sieve = Sieve(block, center, low[some], high[some], shares[some].sum(), count_ends)
        result[chosen], missed = sieve.select(part, bracket[chosen] - some.start)
        for column in np.flatnonzero(missed):
            one = slice(column, column + 1)
            its_center = None if center is None else center[one]
            result[chosen, one] = sieve_quantiles(
                block[:, one], part, its_center, budget, 2 * margin
            )
    return result
