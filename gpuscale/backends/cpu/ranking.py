"""`maps.Quantile` on a tile: a branch-free search among each column's distinct quantiles."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from gpuscale.backends.cpu.guide import Guide
from gpuscale.backends.cpu.ops import SweepOps
from gpuscale.backends.cpu.scratch import scratch
from gpuscale.backends.cpu.tiles import LANES, Strip, take_into
from gpuscale.maps import NORMAL_LIMIT
from gpuscale.maps.quantile import blend, normal_score, rank_between

GUIDED_ROWS = 4096
"""From here on a `Guide` saves more than it takes to build."""
FEW_COMPARISONS = 1 << 15
"""Up to here, comparing with every knot at once beats the many calls of a search."""

_OPS = SweepOps()


def guide_pays(block: np.ndarray) -> bool:
    return block.shape[0] * block.shape[2] >= GUIDED_ROWS


class Ranker:
    """Search tables for some features. Knots are distinct quantiles, then one NaN or more."""

    def __init__(self, quantiles: np.ndarray, normal: bool) -> None:
        self.normal = normal
        columns = np.ascontiguousarray(quantiles.T)
        features, levels = columns.shape
        self.last = max(levels - 1, 1)
        ends_run = np.ones(columns.shape, bool)
        np.not_equal(columns[:, :-1], columns[:, 1:], out=ends_run[:, :-1])
        self.counts = np.count_nonzero(ends_run, axis=1)
        self.width = int(self.counts.max()) + 1
        used = np.arange(self.width) < self.counts[:, None]
        each, top = np.arange(features), self.counts - 1

        self.knots = np.full(used.shape, np.nan, columns.dtype)
        self.knots[used] = columns[ends_run]
        self.uppers = np.roll(self.knots, -1, axis=1)
        # No value lies above the top knot, so any other number closes its interval.
        self.uppers[each, top] = columns[:, -1] == 0

        # Each knot's rank for a value equal to it, and for the values just above it.
        self.ranks = np.zeros((*used.shape, 2), columns.dtype)
        on, after = self.ranks[..., 0], self.ranks[..., 1]
        every_rank = np.broadcast_to(np.arange(levels, dtype=columns.dtype), columns.shape)
        after[used] = every_rank[ends_run]
        on[:, 1:] = (after[:, :-1] + after[:, 1:] + 1) / 2
        on[each, top] = after[each, top] = self.last if normal else levels - 1
        on[:, 0] = 0
        self.ends = np.array([columns[:, 0], columns[:, -1]])
        # The narrower the indices, the faster they add, and the more of the guide stays in cache.
        self.starts = (each * self.width).astype(np.min_scalar_type(self.ranks.size))
        self._has_huge_gap = bool(np.isinf(self.ends[1] - self.ends[0]).any())

    @cached_property
    def _guide(self) -> Guide:
        return Guide(self.knots, self.starts.dtype)

    def _search(self, x: np.ndarray, strip: Strip, guided: bool) -> np.ndarray:
        """The flat index of the last knot at or below each x."""
        if x.size * self.width <= FEW_COMPARISONS:
            passed = self.knots[:, None, 1:] <= x[..., None]
            return np.asarray(passed.argmin(axis=-1) + self.starts[:, None], np.intp)
        index = scratch(
            "operand 1", x.shape, self.starts.dtype if guided or x.size > LANES else np.intp
        )
        if guided:
            guide, window = self._guide, self._guide.window
            guide.starts(x, strip.lay_out(guide.operands), index)
        else:
            index[...], window = strip.lay_out(self.starts), self.width
        knots = self.knots.ravel()
        reached, step = scratch("mask", x.shape, bool), scratch("lost", x.shape, index.dtype)
        while window > 1:
            half = window // 2
            np.less_equal(take_into("term", knots[half:], _widened(index)), x, out=reached)
            step[...] = reached.view(np.uint8)
            index += step if half == 1 else np.multiply(step, half, out=step)
            window -= half
        return index

    def score(self, strip: Strip, guided: bool, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Each value's rank as a share of all ranks, or as a normal score."""
        ends = strip.lay_out(self.ends)
        inside = np.maximum(x, ends[0], out=_OPS.scratch("side", x))
        index = self._search(np.minimum(inside, ends[1], out=inside), strip, guided)
        places = _widened(index)
        lower = take_into("term", self.knots, places)
        upper = take_into("sum", self.uppers, places)
        index += index
        # x, not `inside`: a value above a constant column has the top rank.
        index += np.greater(x, lower, out=scratch("mask", x.shape, bool)).view(np.uint8)
        rank = take_into("lost", self.ranks, _widened(index))
        last = self.last if self.normal else None
        below, above = rank_between(_OPS, inside, lower, upper, rank, last, self._has_huge_gap)
        return score_of(below, above, self.last, self.normal, out)


def _widened(index: np.ndarray) -> np.ndarray:
    """Indices in the dtype that `take` reads, which it would otherwise allocate."""
    if index.dtype == np.intp:
        return index
    wide = scratch("operand 0", index.shape, np.intp)
    wide[...] = index
    return wide


def score_of(
    below: np.ndarray, above: np.ndarray, last: Any, normal: bool, out: np.ndarray
) -> np.ndarray:
    """The output, from a rank's distances to 0 and to the `last`. Overwrites `below`."""
    if not normal:
        return np.divide(below, last, out=out)
    if below.dtype == np.float32:
        return normal_score(_OPS, below, above, last, out)
    tail = np.minimum(below, above, out=_OPS.scratch("term", below))
    tail /= last
    size = np.negative(ndtri(tail, out=tail), out=tail).clip(0, NORMAL_LIMIT, out=tail)
    return _OPS.with_sign_of(np.abs(size, out=size), np.subtract(below, above, out=below), out)


def values_at(
    quantiles: np.ndarray, strip: Strip, normal: bool, limit: float, z: np.ndarray, out: np.ndarray
) -> None:
    """The inverse, in float64: a float32 rank is too coarse beside a wide gap between quantiles."""
    levels, features = quantiles.shape
    last, position, whole = levels - 1, _OPS.scratch("side", z), _OPS.scratch("lost", z)
    near, far = (scratch(f"operand {number}", z.shape, np.intp) for number in (0, 1))
    if normal:
        # Counted from the nearer end, where the tail's probability is accurate.
        np.abs(z, out=whole)
        ndtr(np.negative(whole, out=position), out=position)
        position *= whole < limit
    else:
        z.clip(0, 1, out=position)
    position *= last
    position -= np.floor(position, out=whole)
    near[...] = whole
    far[...] = np.add(whole, 1, out=whole).clip(0, last, out=whole)
    if normal:
        from_top = np.multiply(z > 0, last, out=scratch("lost", z.shape, np.intp))
    ends, column = [], strip.spread(np.arange(features))
    for level, slot in ((near, "term"), (far, "sum")):
        if normal:
            np.abs(np.subtract(level, from_top, out=level), out=level)
        level *= features
        level += column
        ends.append(quantiles.take(level, mode="clip", out=_OPS.scratch(slot, z)))
    out[...] = blend(_OPS, ends[0], ends[1], position)
