"""Cuts a block into strips, one task each, and strips into tiles that stay in cache.

The cuts depend on the block's shape alone, so results do not depend on the number of threads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from gpuscale.backends.cpu.threads import run

TILE = 1 << 16
"""Values in a tile."""
LANES = 1 << 12
"""Values that NumPy's inner loop should cover: short rows are folded together up to this."""
STRIP_TILES = 16
"""The most tiles in a strip, which also bounds how long a running sum gets."""
LONG_RUN = 256
"""From this many adjacent values of one feature, NumPy's loop runs well along them."""


def arrange(block: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Views of equally shaped blocks, with the rows split as they lie in the first one's memory."""
    blocks = [block, *others]
    outer, features, inner = block.shape
    if outer > 1 and inner > 1:
        if any(each.strides[0] != inner * each.strides[2] for each in blocks):
            return blocks
        blocks = [each.transpose(0, 2, 1).reshape(-1, features, 1) for each in blocks]
        outer = outer * inner
    rows_step, feature_step = blocks[0].strides[0 if outer > 1 else 2], blocks[0].strides[1]
    by_column = outer * inner > 1 and (features == 1 or abs(rows_step) < abs(feature_step))
    return [each.T for each in blocks] if by_column == (outer > 1) else blocks


def spans(stop: int, most: int, start: int = 0) -> list[slice]:
    """The fewest slices of at most that length to cover a range, all of about one length."""
    count = -(-(stop - start) // most)
    return [
        slice(start + (stop - start) * i // count, start + (stop - start) * (i + 1) // count)
        for i in range(count)
    ]


@dataclass(frozen=True)
class Strip:
    """Some rows of some features. A tile is (groups, fold, features, inner)."""

    features: slice
    rows: tuple[tuple[slice, slice], ...]
    """The outer and inner range of each tile."""
    fold: int
    inner: int | None
    """The inner size where NumPy's loop crosses the features; None where it stays in one."""

    def tiles(self, block: np.ndarray) -> Iterator[np.ndarray]:
        for outer, inner in self.rows:
            tile = block[outer, self.features, inner]
            yield tile.reshape(-1, self.fold, *tile.shape[1:])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values that end in a feature axis, laid out so that each row broadcasts over a tile."""
        return self.lay_out(values[..., self.features])

    def lay_out(self, values: np.ndarray) -> np.ndarray:
        """`spread`, for values that cover this strip's features alone."""
        values = values[..., None, :, None]
        if self.fold > 1:
            values = values.repeat(self.inner or 1, axis=-1).repeat(self.fold, axis=-3)
        return values

    def reduce(self, ufunc: np.ufunc, tile: np.ndarray, dtype: Any = None) -> np.ndarray:
        """The fast part of a reduction over rows. The lanes of a strip's tiles can be combined."""
        if self.inner:
            return ufunc.reduce(tile, axis=0, dtype=dtype)
        return ufunc.reduce(tile, axis=(0, 3), dtype=dtype)[..., None]

    def finish(self, ufunc: np.ufunc, lanes: np.ndarray) -> np.ndarray:
        """Lanes, with any leading axes, reduced to one value for each feature."""
        # Along a contiguous axis NumPy is fast, and adds pairwise.
        by_feature = np.ascontiguousarray(lanes.swapaxes(-3, -2))
        return ufunc.reduce(by_feature, axis=(-2, -1))


@lru_cache(maxsize=64)
def strips(shape: tuple[int, int, int], widest: int = TILE) -> tuple[Strip, ...]:
    """Strips of at most `widest` features that cover an arranged block."""
    outer, features, inner = shape
    if inner >= LONG_RUN or (outer == 1 and inner > 1):
        length, fold, lane = min(inner, TILE), 1, None
        width = min(features, widest, TILE // length)
    else:
        length, lane = inner, inner
        width = min(features, widest, max(LANES, TILE // outer) // inner)
        # Folding pays once the parameters laid out for it are used several times.
        fold = max(1, min(LANES // (width * inner), outer // 16)) if width == features else 1
    groups = TILE // (fold * width * length)
    rows = [
        (slice(part.start * fold, part.stop * fold), run)
        for part, run in product(spans(outer // fold, groups), spans(inner, length))
    ]
    # Short strips where there are few tiles, so that several threads still have work.
    per_strip = min(STRIP_TILES, max(2, outer * features * inner // (8 * TILE)))
    cut = [
        Strip(columns, tuple(rows[tiles]), fold, lane)
        for tiles, columns in product(spans(len(rows), per_strip), spans(features, width))
    ]
    if outer % fold:
        cut.append(
            Strip(slice(0, features), ((slice(-(outer % fold), None), slice(None)),), 1, lane)
        )
    return tuple(cut)


def run_strips(work: Callable[[Strip], Any], block: np.ndarray, widest: int = TILE) -> list[Any]:
    """Each strip's result. A block of one tile is not worth waking a thread for."""
    cut = strips(block.shape, widest)
    if block.size > TILE:
        return run(work, cut)
    return run(lambda all_strips: [work(strip) for strip in all_strips], [cut])[0]


def summarise(
    work: Callable[[Strip], np.ndarray], block: np.ndarray, merge: np.ufunc = np.add
) -> np.ndarray:
    """Merge the (..., features) results of all strips, in a fixed order."""
    parts = run_strips(work, block)
    if len(parts) == 1:
        return parts[0]
    total = np.empty((*parts[0].shape[:-1], block.shape[1]), parts[0].dtype)
    filled = 0
    with np.errstate(all="ignore"):
        for strip, part in zip(strips(block.shape), parts, strict=True):
            place = total[..., strip.features]
            place[...] = part if strip.features.start >= filled else merge(place, part)
            filled = max(filled, strip.features.stop)
    return total


def widened(tile: np.ndarray) -> np.ndarray:
    """A tile as floats that hold its values and that NumPy is fast on."""
    return tile.astype(
        np.float32 if tile.itemsize <= 2 or tile.dtype == np.float32 else np.float64, copy=False
    )
