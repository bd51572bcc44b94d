"""The sparse backend on the CPU: threads, and ways to work on ordinary data as it is stored.

Regrouping a matrix costs more there than the statistics do. What a short cut cannot do to full
precision it leaves to the general backend.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from gpuscale.backends.base import Flags
from gpuscale.backends.cpu import threads
from gpuscale.backends.sparse.backend import R, SparseBackend, T
from gpuscale.backends.sparse.block import Run, SparseBlock
from gpuscale.maps import FLOAT64, UnitNorm
from gpuscale.summaries import Extrema, Moments
from gpuscale.typing import Array, Floats

ENTRIES = 1 << 17
SUMMED_ROWS = 1 << 13
"""SciPy adds a column's values one by one. This many lose less than float64's tolerance."""
STRIPES = 8
"""Runs of rows are merged in this many fixed stripes, so the thread count changes no bit."""
PROBED_ROWS = 8


class HostSparseBackend(SparseBackend):
    entries = ENTRIES

    def _each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return threads.run(function, items)

    def extrema(self, block: SparseBlock) -> Extrema:
        gaps = _has_gaps(block) & block.zeros_count
        all_gaps = gaps.all()

        def reach(run: Run) -> Floats:
            """Per column: the negated minimum, the maximum, and 1 if it holds NaN."""
            part, _ = block.cut(run)
            values, lowest = part.data, part.data.min(initial=np.inf)
            found = np.full((3, part.shape[1]), -np.inf, values.dtype)
            if np.isnan(lowest):
                _raise_to(found[2], part, np.isnan(values).astype(values.dtype))
            if not (all_gaps and lowest >= 0):
                _raise_to(
                    found[0], part, np.fmax(-values, -np.inf) if np.isnan(lowest) else -values
                )
            _raise_to(found[1], part, np.fmax(values, -np.inf) if np.isnan(lowest) else values)
            return found

        depth, height, has_nan = _over_columns(reach, np.maximum, block, _column_runs(block))
        depth, height = np.maximum([depth, height], np.where(gaps, 0.0, -np.inf))
        empty = (depth == -np.inf) & (height == -np.inf)
        minimum, maximum = np.where(empty, np.nan, [0.0 - depth, height + 0.0])
        return Extrema(block.shape[0], has_nan > 0, minimum, maximum).require_finite()

    def moments(self, block: SparseBlock, weights: Array | None = None) -> Moments:
        """From the sums of x and x squared, which do not cancel where a column has many zeros."""
        runs = _column_runs(block, SUMMED_ROWS if block.by_rows else None)
        if block.by_rows and len(runs) * block.shape[1] > 16 * len(block.data) + ENTRIES:
            return super().moments(block, weights)
        total = float(block.shape[0] if weights is None else weights.sum())
        shares = None if weights is None else weights / total
        try:
            sums = _over_columns(lambda run: _sums(block, run, shares), np.add, block, runs)
        except FloatingPointError:
            return super().moments(block, weights)
        whole = total if weights is None else 1.0
        with np.errstate(all="ignore"):
            present = whole - sums[2]
            mean, square = sums[:2] / present
            std = np.sqrt(square - mean * mean)
            in_range = (square < 1e280) & ((square > 1e-280) | (square == 0))
            trusted = in_range & (mean * mean <= 0.75 * square) & (present > whole / 4)
        count, low = present * (total / whole), np.zeros_like(mean)
        if not trusted.all():
            self._refuse_infinity(block)
            rest = super().moments(_some_columns(block, ~trusted), weights)
            count[~trusted], std[~trusted] = rest.count, rest.std
            mean[~trusted], low[~trusted] = rest.mean, rest.mean_low
        return Moments(count, mean, low, std)

    def _normalize(self, map: UnitNorm, block: SparseBlock, out: Array, check: bool) -> list[Flags]:
        general = super()._normalize

        def work(run: Run) -> list[Flags]:
            part, entries = block.cut(run)
            norms = _plain_norms(part, map.norm)
            if norms is None:
                return general(map, part, out[entries], check)
            np.divide(part.data, part.per_entry(norms), out=out[entries])
            return []

        return [flags for found in threads.run(work, block.runs(ENTRIES)) for flags in found]


def has_duplicates(block: SparseBlock) -> bool:
    """Whether a position is stored twice. Sorting keys is much faster than sorting the matrix."""
    width = block.shape[block.by_rows]

    def work(run: Run) -> bool:
        part, _ = block.cut(run)
        key = np.int32 if len(part) * width < 2**31 else np.int64
        keys = part.per_entry(np.arange(len(part), dtype=key) * width) + part.indices
        keys.sort()
        return bool((keys[1:] == keys[:-1]).any())

    return any(threads.run(work, block.runs(ENTRIES // 4)))


def _column_runs(block: SparseBlock, most_lines: int | None = None) -> list[Run]:
    """A run of rows yields a value for every column, so it is long enough to be worth that."""
    return block.runs(max(ENTRIES, 8 * block.shape[1] * block.by_rows), most_lines)


def _over_columns(
    work: Callable[[Run], Floats], merge: np.ufunc, block: SparseBlock, runs: list[Run]
) -> Floats:
    """Combines the (..., columns) results of all runs."""
    if not block.by_rows:
        return np.concatenate(threads.run(work, runs), axis=-1)
    stripes = [runs[start::STRIPES] for start in range(min(STRIPES, len(runs)))]
    with np.errstate(all="ignore"):
        return reduce(merge, threads.run(lambda some: reduce(merge, map(work, some)), stripes))


def _reduce_lines(operation: np.ufunc, block: SparseBlock, values: Array, empty: float) -> Array:
    starts = block.indptr[:-1]
    filled = starts < block.indptr[1:]
    if filled.all():
        return operation.reduceat(values, starts)
    result = np.full(len(block), empty, values.dtype)
    result[filled] = operation.reduceat(values, starts[filled])
    return result


def _raise_to(maxima: Array, block: SparseBlock, values: Array) -> None:
    """Sets each column's entry of `maxima`, which starts at -inf, to its largest value."""
    if block.by_rows:
        np.maximum.at(maxima, block.indices, values)
    else:
        maxima[:] = _reduce_lines(np.maximum, block, values, -np.inf)


def _has_gaps(block: SparseBlock) -> np.ndarray:
    """Whether each column has a row that is not stored."""
    rows, features = block.shape
    if not block.by_rows:
        return np.diff(block.indptr) < rows
    # A few rows nearly always show that no column is full, which saves counting.
    probed = range(0, rows, -(-rows // PROBED_ROWS))
    seen = np.concatenate([block.indices[slice(*block.indptr[row : row + 2])] for row in probed])
    gaps = np.bincount(seen, minlength=features) < len(probed)
    if gaps.all():
        return gaps

    def count(run: Run) -> Array:
        return np.bincount(block.cut(run)[0].indices, minlength=features)

    return _over_columns(count, np.add, block, _column_runs(block)) < rows


def _sums(block: SparseBlock, run: Run, weights: Floats | None) -> Floats:
    """Weighted sums of x, of x squared and of NaN. Squares out of range raise."""
    part, _ = block.cut(run)
    values = part.data.astype(FLOAT64)
    if part.by_rows:
        # A row of weights times the matrix, as the transpose times a column.
        matrix = replace(part, data=values, shape=part.shape[::-1], by_rows=False).to_scipy()
        factors = np.ones(len(part)) if weights is None else weights[slice(*run)]

        def total(terms: Floats) -> Floats:
            matrix.data = terms
            return np.asarray(matrix @ factors)
    else:
        factors = None if weights is None else weights.take(part.indices)

        def total(terms: Floats) -> Floats:
            terms = terms if factors is None else terms * factors
            return np.asarray(_reduce_lines(np.add, part, terms, 0.0))

    sums = np.zeros((3, part.shape[1]))
    if np.isnan(part.data.min(initial=0)):
        missing = np.isnan(values)
        values[missing] = 0
        sums[2] = total(missing.astype(FLOAT64))
    sums[0] = total(values)
    with np.errstate(over="raise", under="raise"):
        np.square(values, out=values)
    sums[1] = total(values)
    return sums


def _some_columns(block: SparseBlock, chosen: np.ndarray) -> SparseBlock:
    if chosen.all():
        return block
    some = block.to_scipy()[:, np.flatnonzero(chosen)]
    return replace(
        block, data=some.data, indices=some.indices, indptr=some.indptr, shape=some.shape
    )


def _plain_norms(block: SparseBlock, norm: str) -> Array | None:
    """Each row's norm, and 1 for zeros; None if a value is not finite or too far from 1."""
    try:
        with np.errstate(over="raise", under="raise"):
            sizes = np.square(block.data) if norm == "l2" else abs(block.data)
            norms = _reduce_lines(np.maximum if norm == "max" else np.add, block, sizes, 0.0)
    except FloatingPointError:
        return None
    if not np.isfinite(norms.max()):
        return None
    norms[norms == 0] = 1
    return np.sqrt(norms, out=norms) if norm == "l2" else norms
