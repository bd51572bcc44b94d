"""Quantiles by sorting copies of whole columns, a few at a time."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from gpuscale.backends.cpu.extrema import extrema
from gpuscale.backends.cpu.threads import run
from gpuscale.backends.cpu.tiles import LARGE_TILE, TILE, float_for, row_spans, spans
from gpuscale.floats import FLOAT64
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Counts, Floats

GROUP_VALUES = 1 << 22
"""Columns are copied in groups of this size, which stay in the last cache..."""
GROUP_FEATURES = 32
"""...but wide enough to use the cache lines of row-major data, if memory allows."""
_PIECE_FEATURES = 64
_ALIASING_STRIDE = 1024
"""Rows a multiple of this many bytes apart evict each other from the cache."""


def ranked_dtype(block: np.ndarray, center: Floats | None) -> np.dtype:
    return float_for(block.dtype) if center is None else FLOAT64


def _copy_piece(
    block: np.ndarray, columns: np.ndarray, piece: tuple[tuple[slice, slice], slice]
) -> None:
    (outer, inner), features = piece
    values = block[outer, features, inner]
    if values.shape[2] == 1 and values.strides[0] % _ALIASING_STRIDE == 0:
        values = values.copy()
    columns[features, outer, inner] = values.swapaxes(0, 1)


def copy_columns(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(features, rows), transposed in pieces that stay in cache."""
    outer, features, inner = block.shape
    columns = np.empty((features, outer, inner), dtype)
    width = min(features, max(_PIECE_FEATURES, TILE // (outer * inner)))
    pieces = product(row_spans(outer, inner, TILE // width), spans(features, width))
    run(partial(_copy_piece, block, columns), list(pieces), alone=block.size <= LARGE_TILE)
    return columns.reshape(features, -1)


def _count_present(columns: np.ndarray) -> Counts:
    """The values that are not NaN in each sorted column."""
    count = np.full(len(columns), columns.shape[1])
    if np.isnan(columns[:, -1]).any():
        count -= np.count_nonzero(np.isnan(columns), axis=1)
    return count


def visit_sorted(
    visit: Callable[[slice, np.ndarray, Counts], None],
    block: np.ndarray,
    center: Floats | None,
    budget: int,
) -> bool:
    """Show `visit` some features at a time: their sorted x or |x - center|, and their counts.

    Returns whether the values were free of infinity.
    """
    rows, dtype = block.shape[0] * block.shape[2], ranked_dtype(block, center)

    def sort_group(group: slice) -> bool:
        copied = copy_columns(block[:, group], dtype)

        def sort(batch: slice) -> bool:
            columns = copied[batch]
            features = slice(group.start + batch.start, group.start + batch.stop)
            if center is not None:
                columns -= center[features, None]
                np.abs(columns, out=columns)
            columns.sort()
            count = _count_present(columns)
            visit(features, columns, count)
            ends = columns[:, 0], columns[np.arange(len(columns)), count - 1]
            return not np.isinf(ends).any()

        return all(run(sort, spans(len(copied), TILE // rows)))

    width = min(max(GROUP_VALUES // rows, GROUP_FEATURES), budget // (rows * dtype.itemsize))
    finite = [sort_group(group) for group in spans(block.shape[1], width)]
    return all(finite)


def sort_quantiles(block: np.ndarray, levels: Levels, center: Floats | None, budget: int) -> Floats:
    result = np.empty((len(levels.numerators), block.shape[1]))

    def pick(features: slice, columns: np.ndarray, count: Counts) -> None:
        rank, fraction = levels.ranks(count[:1] if (count == count[0]).all() else count)
        each = np.arange(len(columns))
        lower, upper = columns[each, np.array([rank, rank + (fraction > 0)])].astype(FLOAT64)
        result[:, features] = interpolate(lower, upper, fraction)

    if not visit_sorted(pick, block, center, budget):
        extrema(block)  # Raises, unless it was only a distance from the centre that overflowed.
    return result
