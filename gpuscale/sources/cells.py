"""The two passes of selection: count the values up to some edges, or collect those between.

Values are compared as keys: integers in the order of the floats whose bits they are. Keys sort
NaN beyond the infinities, have a predecessor, and survive a GPU that flushes subnormals.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from gpuscale.backends.arrays import beside, move, namespace
from gpuscale.backends.cpu.sorting import copy_columns
from gpuscale.backends.cpu.threads import run
from gpuscale.sources.base import Part
from gpuscale.sources.pieces import cut
from gpuscale.typing import Array, Counts, Floats

PIECE_VALUES = 1 << 21
"""Values turned into keys at once."""

MOST_SCANS = 8
"""Up to this many cells a column, comparing every key with each is faster than sorting."""

LONG_SEARCH = 128
"""From this many edges a column, a NumPy call for each column beats bisecting all at once."""

THREAD_VALUES = 1 << 17
"""Keys and edges given to one thread at a time."""


def _flip(bits: Array) -> Array:
    """Reverse the order of the negative numbers, in place. This is its own inverse."""
    sign = bits >> (8 * bits.itemsize - 1)
    sign &= np.iinfo(bits.dtype).max
    bits ^= sign
    return bits


def to_keys(values: np.ndarray) -> np.ndarray:
    return np.asarray(_flip(values.view(f"i{values.itemsize}").copy()))


def from_keys(keys: np.ndarray) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(_flip(keys.copy()).view(f"f{keys.itemsize}"), np.float64)


def count_up_to(ascending: Array, edges: Array) -> Array:
    """`searchsorted(side="right")` of each row of `edges` in the same row of `ascending`."""
    xp = namespace(ascending)
    rows, length = ascending.shape
    if xp is np and edges.shape[1] >= LONG_SEARCH:
        pairs = zip(ascending, edges, strict=True)
        return np.stack([row.searchsorted(wanted, "right") for row, wanted in pairs])
    flat, starts = ascending.ravel(), xp.arange(rows)[:, None] * length
    found = starts + xp.zeros(edges.shape, xp.int64)
    while length > 1:
        half = length // 2
        found += half * (flat.take(found + half) <= edges)
        length -= half
    return found + (flat.take(found) <= edges) - starts


@dataclass(frozen=True)
class Tally:
    """For each edge, (features, edges): the keys up to it, and the nearest on either side."""

    count: Counts
    below: np.ndarray
    above: np.ndarray

    def merge(self, other: "Tally") -> "Tally":
        return Tally(
            self.count + other.count,
            np.maximum(self.below, other.below),
            np.minimum(self.above, other.above),
        )


@dataclass(frozen=True)
class Haul:
    """The keys found in some cells, each with the flat number of its cell."""

    cells: np.ndarray
    keys: np.ndarray

    def merge(self, other: "Haul") -> "Haul":
        return Haul(np.append(self.cells, other.cells), np.append(self.keys, other.keys))


def tally_of(edges: np.ndarray, center: Floats | None, part: Part) -> Tally:
    def tally(xp: Any, keys: Array, columns: slice) -> tuple[Array, ...]:
        keys.sort()
        count = count_up_to(keys, xp.asarray(edges[columns]))
        limits, length = np.iinfo(keys.dtype), keys.shape[1]
        after = count + xp.arange(len(keys))[:, None] * length
        below = xp.where(count > 0, keys.take((after - 1).clip(0, None)), limits.min)
        above = xp.where(count < length, keys.take(after.clip(0, keys.size - 1)), limits.max)
        return count, below, above

    pieces = _read_keys(part.block, edges, center, tally)
    return reduce(Tally.merge, (Tally(*fields) for fields in pieces))


def haul_of(bounds: np.ndarray, center: Floats | None, part: Part) -> Haul:
    """`bounds` is (features, 2 * cells); a cell is above its first bound and up to its second."""
    per_column = bounds.shape[1] // 2
    find = _scan if per_column <= MOST_SCANS else _search

    def haul(xp: Any, keys: Array, columns: slice) -> tuple[Array, ...]:
        cells, index = find(xp, keys, xp.asarray(bounds[columns]))
        return (cells + columns.start * per_column).astype(xp.uint32), keys.take(index)

    pieces = _read_keys(part.block, bounds, center, haul)
    return reduce(Haul.merge, (Haul(*fields) for fields in pieces))


def _scan(xp: Any, keys: Array, bounds: Array) -> tuple[Array, Array]:
    """The flat cell and index of each key in a cell, by one look at all keys for each cell."""
    per_column = bounds.shape[1] // 2
    found = [
        xp.flatnonzero((keys > bounds[:, 2 * cell, None]) & (keys <= bounds[:, 2 * cell + 1, None]))
        for cell in range(per_column)
    ]
    cells = [index // keys.shape[1] * per_column + cell for cell, index in enumerate(found)]
    return xp.concatenate(cells), xp.concatenate(found)


def _search(xp: Any, keys: Array, bounds: Array) -> tuple[np.ndarray, Array]:
    """The same for many cells, by sorting the keys in place."""
    keys.sort()
    count = move(count_up_to(keys, bounds), None)
    starts, stops = (count + np.arange(len(keys))[:, None] * keys.shape[1]).reshape(-1, 2).T
    sizes = stops - starts
    cells = np.repeat(np.arange(len(sizes)), sizes)
    return cells, xp.asarray(np.arange(len(cells)) + (stops - np.cumsum(sizes))[cells])


def _read_keys(
    block: Array,
    edges: np.ndarray,
    center: Floats | None,
    read: Callable[[Any, Array, slice], tuple[Array, ...]],
) -> Iterator[list[np.ndarray]]:
    """For each piece of a block, what `read` finds in its keys, joined over the columns."""
    xp, dtype = namespace(block), np.dtype(f"f{edges.itemsize}")

    def read_columns(columns: Array, group: slice) -> tuple[np.ndarray, ...]:
        values = columns[group]
        if center is not None:
            values -= xp.asarray(center[group, None])
            xp.abs(values, out=values)
        return tuple(
            move(field, None) for field in read(xp, _flip(values.view(edges.dtype)), group)
        )

    def read_piece(piece: Array) -> list[np.ndarray]:
        if xp is np:
            columns, share = copy_columns(piece, dtype), THREAD_VALUES
        else:
            columns = piece.swapaxes(0, 1).astype(dtype, order="C").reshape(len(edges), -1)
            share = 2 * PIECE_VALUES
        step = max(share // (columns.shape[1] + edges.shape[1]), 1)
        groups = [slice(start, start + step) for start in range(0, len(edges), step)]
        found = (run if xp is np else map)(partial(read_columns, columns), groups)
        return [np.concatenate(field) for field in zip(*found, strict=True)]

    # Every piece is searched for all edges, so it should outnumber them.
    for index in cut(block.shape, max(PIECE_VALUES, 2 * edges.size)):
        with beside(block):
            fields = read_piece(block[index])
        yield fields
