"""Quantiles and tallies read off columns that are sorted, with NumPy or CuPy.

`ascending` is (features, rows), with each column as a sorted row and NaN last.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from gpuscale.backends.arrays import beside, move, namespace
from gpuscale.backends.cpu.tiles import row_spans
from gpuscale.selection.ordering import count_up_to, ordinal
from gpuscale.selection.tally import Collected, Query, Tally
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Array, Counts, Floats

PIECE_VALUES = 1 << 21
"""Values that a tally sorts at once."""


def count_present(ascending: Array) -> Counts:
    if isinstance(ascending, np.ndarray) and not np.isnan(ascending[:, -1]).any():
        return np.full(len(ascending), ascending.shape[1])
    counts: Counts = move((ascending == ascending).sum(axis=1), None)
    return counts


def sorted_quantiles(
    ascending: Array, levels: Levels, unstored: tuple[Floats, Counts] | None = None
) -> Floats:
    """(levels, features). `unstored` gives each column one more value, and how often it occurs."""
    xp, count = namespace(ascending), count_present(ascending)
    if unstored:
        value, times = unstored
        count = count + times
    rank, fraction = levels.ranks(count[:1] if (count == count[0]).all() else count)
    ranks = places = np.array([rank, rank + (fraction > 0)])
    if unstored:
        before = move((ascending < xp.asarray(value)[:, None]).sum(axis=1), None)
        places = np.where(ranks < before, ranks, ranks - times).clip(0, ascending.shape[1] - 1)
    starts = np.arange(len(ascending)) * ascending.shape[1]
    found = move(ascending.take(xp.asarray(starts + places)), None).astype(np.float64)
    if unstored:
        found = np.where((ranks >= before) & (ranks < before + times), value, found)
    return interpolate(found[0], found[1], fraction)


def _comparable(values: Array) -> Array:
    """CuPy's kernels flush subnormal floats to zero, so on a GPU integers stand in for them."""
    if isinstance(values, np.ndarray):
        return values
    bits = values.view(f"i{values.itemsize}")
    return namespace(values).where(values == values, ordinal(bits), np.iinfo(bits.dtype).max)


def sorted_tally(ascending: Array, query: Query, places: slice | Counts) -> Tally:
    """The tally of the columns at those places in the query."""
    xp, length = namespace(ascending), ascending.shape[1]
    count = count_up_to(xp, _comparable(ascending), _comparable(xp.asarray(query.edges[places])))
    after = count + xp.arange(len(ascending))[:, None] * length
    below, above = (move(ascending.take(k % ascending.size), None) for k in (after - 1, after))
    count, after, cells = move(count, None), move(after, None), query.collected_cells
    below[count == 0], above[count == count[:, -1:]] = -np.inf, np.inf

    sizes = count[:, cells] - count[:, cells - 1]
    index = (after[:, cells].ravel() - sizes.cumsum()).repeat(sizes.ravel())
    values = move(ascending.take(xp.asarray(index + np.arange(len(index)))), None)
    owners = query.owners[places].repeat(sizes.sum(axis=1))
    return Tally(count, below, above, (Collected(owners, values),))


def side_by_side(tallies: Sequence[Tally]) -> Tally:
    """One tally from those of consecutive runs of columns."""
    fields = [(each.count, each.below, each.above, *each.collected[0]) for each in tallies]
    count, below, above, *collected = map(np.concatenate, zip(*fields, strict=True))
    return Tally(count, below, above, (Collected(*collected),))


def pieces_of(block: Array, query: Query, most_rows: int) -> list[tuple[slice, slice]]:
    """Runs of rows to sort apart. Each is searched for every edge, so it should outnumber them."""
    features, edges = query.edges.shape
    rows = max(min(PIECE_VALUES // features, most_rows), 8 * edges)
    return row_spans(block.shape[0], block.shape[2], rows)


def device_tally(block: Array, query: Query) -> Tally:
    """`Backend.tally` for a CuPy block."""
    xp = namespace(block)

    def tally(piece: tuple[slice, slice]) -> Tally:
        values = block[piece[0], query.columns, piece[1]].swapaxes(0, 1)
        ascending = values.astype(query.edges.dtype, order="C").reshape(len(values), -1)
        if query.center is not None:
            ascending = abs(ascending - xp.asarray(query.center[:, None]))
        ascending.sort()
        return sorted_tally(ascending, query, slice(None))

    with beside(block):
        return reduce(Tally.merge, map(tally, pieces_of(block, query, PIECE_VALUES)))
