"""Rows in groups, seen as dense blocks with a column for each group and feature.

Groups of similar length lie side by side, each filled up with NaN to the longest. Every statistic
skips NaN, so a backend finds each group's own, and the padding never doubles the values. The column
for a group and a feature has the number `group * features + feature`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from gpuscale.backends.arrays import beside, home_of, move, namespace
from gpuscale.backends.cpu import threads
from gpuscale.backends.cpu.scratch import scratch
from gpuscale.backends.cpu.tiles import spans
from gpuscale.backends.dispatch import backend_for
from gpuscale.backends.sparse.groups import similar_lines
from gpuscale.errors import BadColumnError
from gpuscale.inputs.dense import float_dtype
from gpuscale.sources.base import Part
from gpuscale.sources.memory import MemorySource
from gpuscale.typing import Array, Counts

R = TypeVar("R")

BLOCK_VALUES = 1 << 18
"""On the CPU, a block of this size is gathered and fitted while it is in cache."""
SHORT_GROUP = 64
"""Up to so many rows, NumPy's loops are quicker across the groups than along them."""


@dataclass(frozen=True)
class Columns:
    """A padded block, valid until the work on it returns."""

    block: Array
    numbers: Counts
    lengths: Counts
    """For each of the block's columns: its number, and its group's rows."""

    def source(self) -> MemorySource:
        return MemorySource(Part(backend_for(home_of(self.block)), self.block))


@dataclass(frozen=True)
class _Batch:
    """Groups of similar length."""

    groups: Counts
    lengths: Counts
    rows: Array | slice
    """(groups, longest) rows of the matrix; or one run of them, if there is no padding."""
    padding: Array | None
    """Where `rows` has no row of the group."""


class PaddedGroups:
    def __init__(self, matrix: Array, groups: Array, count: int) -> None:
        """`matrix` is (rows, features), and `groups` gives each row a number below `count`."""
        self._xp, self._gpu = xp, gpu = namespace(matrix), home_of(matrix)
        self._features = matrix.shape[1]
        self._by_column = self._features == 1 or abs(matrix.strides[0]) < abs(matrix.strides[1])
        with beside(matrix):
            self._values = xp.ascontiguousarray(matrix.T if self._by_column else matrix)
            self._order, self._starts = _order_rows(move(groups, gpu), count)
        self.lengths = np.diff(self._starts)
        self.backend_name = backend_for(gpu).name

    def map(self, work: Callable[[Columns], R]) -> list[R]:
        """The work on every block. An error about a column gets the column's number."""
        rows, features = self._starts[-1], self._features
        # One feature at a time stays in cache, however the groups' rows are scattered.
        is_split = self._by_column and self._gpu is None
        runs = spans(features, BLOCK_VALUES // rows if is_split else features)

        def attempt(task: tuple[slice, _Batch]) -> R | BadColumnError:
            columns = self._gather(*task)
            try:
                return work(columns)
            except BadColumnError as error:
                return error.named(int(columns.numbers[int(error.column)]))

        with beside(self._values):
            tasks = [(run, batch) for run in runs for batch in self._batches]
            results = threads.run(attempt, tasks, alone=self._is_for_one_thread)
        if errors := [result for result in results if isinstance(result, BadColumnError)]:
            raise min(errors, key=lambda error: int(error.column))
        return [result for result in results if not isinstance(result, BadColumnError)]

    @property
    def _is_for_one_thread(self) -> bool:
        return self._gpu is not None or self._values.size < BLOCK_VALUES

    @cached_property
    def _batches(self) -> list[_Batch]:
        """On a GPU there is one for each power of two in the lengths, and so few launches."""
        ascending = np.argsort(self.lengths, kind="stable")
        values = BLOCK_VALUES // (1 if self._by_column else self._features)
        lines = similar_lines(np, self.lengths[ascending], values if self._gpu is None else 2**62)
        chosen = [ascending[some] for some in lines]
        return threads.run(self._batch, chosen, alone=self._is_for_one_thread)

    def _batch(self, groups: Counts) -> _Batch:
        xp, starts, lengths = self._xp, self._starts[groups], self.lengths[groups]
        longest, order = int(lengths[-1]), self._order
        is_even = lengths[0] == longest
        if is_even and order is None and starts[-1] - starts[0] == (len(groups) - 1) * longest:
            return _Batch(groups, lengths, slice(starts[0], starts[-1] + longest), None)
        steps = xp.arange(longest)
        rows, padding = move(starts, self._gpu)[:, None] + steps, None
        if not is_even:
            padding = steps >= move(lengths, self._gpu)[:, None]
            xp.minimum(rows, int(self._starts[-1]) - 1, out=rows)
        return _Batch(groups, lengths, rows if order is None else order.take(rows), padding)

    def _gather(self, features: slice, batch: _Batch) -> Columns:
        count, longest = len(batch.groups), int(batch.lengths[-1])
        own = np.arange(features.start, features.stop)
        values, rows, padding = self._values, batch.rows, batch.padding
        if self._by_column:
            numbers, lengths = np.add.outer(own, batch.groups * self._features), batch.lengths
            if isinstance(rows, slice):
                taken = values[features, rows].reshape(len(own), count, longest)
            else:
                taken = self._take(values[features], rows, 1, padding)
            block = taken.reshape(1, -1, longest)
            if self._gpu is None and longest <= SHORT_GROUP:
                turned = scratch("turned groups", block.shape[::-1], block.dtype)
                turned[...], block = block.T, turned
        else:
            numbers, lengths = (
                np.add.outer(batch.groups * self._features, own),
                batch.lengths[:, None],
            )
            if isinstance(rows, slice):
                rows = self._xp.arange(rows.start, rows.stop).reshape(count, longest)
            taken = self._take(values, rows.T, 0, None if padding is None else padding.T[..., None])
            block = taken.reshape(longest, -1, 1)
        return Columns(block, numbers.ravel(), np.broadcast_to(lengths, numbers.shape).ravel())

    def _take(self, values: Array, rows: Array, axis: int, padding: Array | None) -> Array:
        if self._gpu is None:
            shape = (*values.shape[:axis], *rows.shape, *values.shape[axis + 1 :])
            # Without a mode, NumPy would gather into a buffer first.
            taken = values.take(rows, axis, scratch("groups", shape, values.dtype), "clip")
        else:
            taken = values.take(rows, axis)
        if padding is not None:
            taken = taken.astype(float_dtype(taken.dtype), copy=False)
            self._xp.copyto(taken, taken.dtype.type(np.nan), where=padding)
        return taken


def _order_rows(groups: Array, count: int) -> tuple[Array | None, Counts]:
    """The rows by group, or None if they lie so; and where each group starts, and the last ends."""
    xp = namespace(groups)
    edges = xp.arange(count + 1)
    if not (groups[1:] < groups[:-1]).any():
        return None, move(xp.searchsorted(groups, edges), None)
    # Sorting each group together with its row's number is several times as fast as an argsort.
    bits = len(groups).bit_length()
    packed = groups << bits
    packed |= xp.arange(len(groups))
    packed.sort()
    starts = move(xp.searchsorted(packed, edges << bits), None)
    packed &= (1 << bits) - 1
    return packed, starts
