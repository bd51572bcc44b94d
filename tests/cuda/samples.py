"""Data that is hard for a kernel, and the ways it can lie in memory."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(t) for t in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]


def _with_nan(random, rows, share):
    return np.where(random.random(rows) < share, np.nan, random.normal(2, 3, rows))


def _one_outlier(random, rows):
    return np.where(np.arange(rows) == random.integers(rows), 6e4, random.normal(0, 1e-2, rows))


COLUMNS = {
    "normal": lambda random, rows: random.normal(3, 2, rows),
    "skewed": lambda random, rows: random.lognormal(0, 1.5, rows),
    "negative": lambda random, rows: -random.exponential(4, rows),
    "some NaN": lambda random, rows: _with_nan(random, rows, 0.2),
    "ties": lambda random, rows: random.integers(-2, 3, rows),
    "ascending": lambda random, rows: np.sort(random.normal(0, 5, rows)),
    "descending": lambda random, rows: np.linspace(50, -20, rows),
    "periodic": lambda random, rows: np.arange(rows) % 64 + random.random(rows),
    "alternating": lambda random, rows: np.arange(rows) % 2 * 7.5,
    "constant": lambda random, rows: np.full(rows, 2.7),
    "mostly zero": lambda random, rows: random.normal(9, 9, rows) * (random.random(rows) < 0.1),
    "far from zero": lambda random, rows: random.normal(3e4, 1, rows),
    "one outlier": _one_outlier,
    "mostly NaN": lambda random, rows: _with_nan(random, rows, 0.99),
    "NaN first": lambda random, rows: np.where(
        np.arange(rows) < rows // 2, np.nan, np.arange(rows) % 99
    ),
    "all NaN": lambda random, rows: np.full(rows, np.nan),
}


def table(rows, features, dtype=np.float32, kinds=tuple(COLUMNS)):
    """Columns of the given kinds in turn. Integers span their whole range instead."""
    random, dtype = np.random.default_rng([rows, features]), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random((rows, features)) < 0.3
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, (rows, features), dtype, endpoint=True)
    columns = [COLUMNS[kinds[j % len(kinds)]](random, rows) for j in range(features)]
    return np.stack(columns, axis=1).astype(np.float64).astype(dtype)


def awkward_for_bins(rows, dtype):
    """Columns that span the whole range of a float dtype, or next to none of it."""
    random, limits = np.random.default_rng(rows), np.finfo(dtype)
    signs, steps = random.choice([-1, 1], rows), random.integers(0, 9, rows)
    magnitudes = np.exp2(random.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, rows))
    columns = [
        signs * magnitudes,
        signs * random.uniform(0.5, 1, rows) * limits.max,
        np.where(np.arange(rows) % 2, limits.max, limits.min),
        signs * steps * limits.smallest_subnormal,
        signs * 0.0,
        1 + steps * limits.eps,
        np.where(steps < 4, magnitudes, random.random(rows) * 1e-20),
        steps // 3 * 1e6 + random.random(rows),
    ]
    return np.stack(columns, axis=1).astype(dtype)


class Layout(NamedTuple):
    """A (outer, features, inner) view into a buffer."""

    outer: int | None = None
    """The number of slices to cut the rows into; by default, one each."""
    order: tuple = (0, 1, 2)
    """The axes, slowest first."""
    steps: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    offset: int = 0
    """Elements before the first, which spoil its alignment."""

    def shaped(self, X):
        """X as a block, less the rows that do not fill a slice."""
        outer = min(self.outer or len(X), len(X))
        return X[: len(X) // outer * outer].reshape(outer, -1, X.shape[1]).transpose(0, 2, 1)

    def buffer(self, shape, dtype, fill):
        """Host memory for `view`."""
        extents = np.multiply(shape, np.abs(self.steps)) + self.padding
        return np.full(self.offset + extents.prod(), fill, dtype)

    def view(self, buffer, shape):
        spans = [n * abs(step) for n, step in zip(shape, self.steps, strict=True)]
        whole = buffer[self.offset :].reshape([spans[a] + self.padding[a] for a in self.order])
        whole = whole.transpose(*np.argsort(self.order).tolist())
        return whole[tuple(map(slice, spans))][tuple(slice(None, None, s) for s in self.steps)]


LAYOUTS = {
    "row-major": Layout(),
    "column-major": Layout(outer=1),
    "images": Layout(outer=5),
    "channels last": Layout(outer=5, order=(0, 2, 1)),
    "transposed": Layout(order=(1, 0, 2)),
    "misaligned rows": Layout(offset=1),
    "misaligned columns": Layout(outer=1, offset=3),
    "some columns": Layout(padding=(0, 3, 0)),
    "some rows": Layout(outer=1, padding=(0, 0, 5)),
    "every other": Layout(steps=(2, 2, 1)),
    "reversed": Layout(outer=3, steps=(-1, -1, -1)),
}
DENSE = ["row-major", "column-major"]
