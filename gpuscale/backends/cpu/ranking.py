"""`maps.Quantile` on a tile: a branch-free search among each column's distinct quantiles."""

from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from gpuscale.backends.cpu.ops import NumpyOps
from gpuscale.backends.cpu.tiles import Strip
from gpuscale.maps import NORMAL_LIMIT
from gpuscale.maps.quantile import blend, normal_score, rank_between

BUCKETS = 4096
"""Entries for each feature in the guide that shortens the search."""
FEW_COMPARISONS = 1 << 15
"""Up to here, comparing with every knot at once beats the many calls of a search."""


def guide_pays(block: np.ndarray) -> bool:
    return block.shape[0] * block.shape[2] >= BUCKETS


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
        after[used] = np.broadcast_to(np.arange(levels, dtype=columns.dtype), columns.shape)[
            ends_run
        ]
        on[:, 1:] = (after[:, :-1] + after[:, 1:] + 1) / 2
        on[each, top] = after[each, top] = self.last if normal else levels - 1
        on[:, 0] = 0
        self.ends = np.array([columns[:, 0], columns[:, -1]])
        self.starts = each * self.width

    @cached_property
    def _squash(self) -> np.ndarray:
        """Rows: the middle and the reach of each feature's knots, and its middle bucket."""
        each = np.arange(len(self.knots))
        low, middle, high = (self.knots[each, self.counts * k // 4] for k in (1, 2, 3))
        limits = np.finfo(self.knots.dtype)
        reach = (high / 2 - low / 2).clip(limits.tiny, limits.max / BUCKETS)
        return np.array([middle, reach, (each + 0.5) * (BUCKETS + 2)], self.knots.dtype)

    @staticmethod
    def _bucket(x: np.ndarray, squash: np.ndarray) -> np.ndarray:
        """A bucket that never falls as x rises, rounding included. NaN gives any number."""
        middle, reach, central = squash
        distance = x - middle
        place = np.abs(distance)
        place += reach
        np.divide(reach * (BUCKETS // 2), place, out=place)
        np.subtract(BUCKETS // 2, place, out=place)
        np.copysign(place, distance, out=place)
        place += central
        return place.astype(np.intp)

    @cached_property
    def _guide(self) -> tuple[np.ndarray, int]:
        """Where the search starts for each bucket, and how many knots it must then cover."""
        features = len(self.knots)
        buckets = self._bucket(self.knots, self._squash[..., None])[~np.isnan(self.knots)]
        crowd = np.bincount(buckets, minlength=features * (BUCKETS + 2)).reshape(features, -1)
        window = min(int(crowd.max()) + 1, self.width)
        before = crowd.cumsum(axis=1) - crowd - 1
        return before.clip(0, self.width - window) + self.starts[:, None], window

    def _search(self, x: np.ndarray, strip: Strip, guided: bool) -> np.ndarray:
        """The flat index of the last knot at or below each x."""
        if x.size * self.width <= FEW_COMPARISONS:
            passed = self.knots[:, None, 1:] <= x[..., None]
            return np.asarray(passed.argmin(axis=-1) + self.starts[:, None])
        if guided:
            guide, window = self._guide
            index = guide.take(self._bucket(x, strip.lay_out(self._squash)), mode="clip")
        else:
            index, window = np.empty(x.shape, np.intp), self.width
            index[...] = strip.lay_out(self.starts)
        knots = self.knots.ravel()
        while window > 1:
            half = window // 2
            reached = knots[half:].take(index, mode="clip") <= x
            index += reached if half == 1 else reached * half
            window -= half
        return index

    def score(self, strip: Strip, guided: bool, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Each value's rank as a share of all ranks, or as a normal score."""
        ops = NumpyOps()
        ends = strip.lay_out(self.ends)
        inside = np.minimum(np.maximum(x, ends[0]), ends[1])
        index = self._search(inside, strip, guided)
        lower, upper = self.knots.take(index, mode="clip"), self.uppers.take(index, mode="clip")
        index += index
        # x, not `inside`: a value above a constant column has the top rank.
        index += x > lower
        rank = self.ranks.take(index, mode="clip")
        last = self.last if self.normal else None
        below, above = rank_between(ops, inside, lower, upper, rank, last)
        if self.normal:
            return _normal_score(ops, below, above, self.last, out)
        return np.divide(below, self.last, out=out)


def _normal_score(
    ops: NumpyOps, below: np.ndarray, above: np.ndarray, last: int, out: np.ndarray
) -> np.ndarray:
    if below.dtype == np.float32:
        return normal_score(ops, below, above, last, out)
    z = np.copysign(ndtri(np.minimum(below, above) / last), below - above)
    return ops.clip(z, -NORMAL_LIMIT, NORMAL_LIMIT, out)


def values_at(
    quantiles: np.ndarray, strip: Strip, normal: bool, limit: float, z: np.ndarray, out: np.ndarray
) -> None:
    """The inverse, in float64: a float32 rank is too coarse beside a wide gap between quantiles."""
    levels, features = quantiles.shape
    last = levels - 1
    if normal:
        # Counted from the nearer end, where the tail's probability is accurate.
        depth = np.abs(z)
        position = ndtr(-depth)
        position *= depth < limit
    else:
        position = z.clip(0, 1)
    position *= last
    whole = np.floor(position)
    position -= whole
    near = whole.astype(np.intp)
    far = np.minimum(near + 1, last)
    if normal:
        from_top = (z > 0) * last
        near, far = np.abs(near - from_top), np.abs(far - from_top)
    column = strip.spread(np.arange(features))
    lower, upper = (quantiles.take(level * features + column, mode="clip") for level in (near, far))
    out[...] = blend(NumpyOps(), lower, upper, position)
