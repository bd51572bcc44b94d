"""Maps of a sparse matrix's stored values, through the dense backend's mappers."""

from abc import abstractmethod
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.backends.base import Flags, Mapper
from gpuscale.backends.cpu.tiles import spans
from gpuscale.backends.sparse.block import Run, SparseBlock
from gpuscale.backends.sparse.padding import Padding
from gpuscale.maps import Pointwise, Quantile, UnitNorm
from gpuscale.typing import Array

if TYPE_CHECKING:
    from gpuscale.backends.sparse.backend import SparseBackend


class SparseMapper(Mapper):
    """`out` is an array like the block's `data`."""

    def __init__(self, backend: "SparseBackend", *job: Any) -> None:
        super().__init__(*job)
        self.backend = backend

    @abstractmethod
    def _map_parts(self, block: SparseBlock, out: Array, check: bool) -> list[Flags]: ...

    def __call__(self, block: Any, out: Array, check: bool = True, groups: Array = None) -> Flags:
        found = self._map_parts(block, out, check) if len(block.data) else []
        return reduce(or_, set(found), Flags.NONE)

    def screen(self, block: SparseBlock) -> Flags:
        return self(block, block.xp.empty_like(block.data)) & ~Flags.NO_PREIMAGE


class PointwiseMapper(SparseMapper):
    """The stored values are one dense feature, in which each value's column is its group."""

    def __init__(self, backend: "SparseBackend", map: Pointwise, *job: Any) -> None:
        super().__init__(backend, map, *job)
        if not map.keeps_zeros():
            raise ValueError(
                "Sparse input needs a scaler that keeps zeros: no centre, and a logarithm only at "
                "offset 1. Use '.toarray()'."
            )
        rows = (np.asarray(getattr(map, name)).ravel() for name in map.per_feature)
        self._is_uniform = all((row == row[0]).all() for row in rows)
        own = map.take(slice(1)) if self._is_uniform else map
        self._dense = backend.dense.prepare(own, *job)

    def _map_parts(self, block: SparseBlock, out: Array, check: bool) -> list[Flags]:
        if self._is_uniform:
            return [self._dense(block.data[:, None, None], out[:, None, None], check)]

        def work(entries: slice, columns: Array) -> Flags:
            x, z = block.data[entries, None, None], out[entries, None, None]
            return self._dense(x, z, check, columns[:, None, None]) if len(x) else Flags.NONE

        def of_columns(run: Run) -> Flags:
            part, entries = block.cut(run)
            return work(entries, part.per_entry(block.xp.arange(*run)))

        # The CPU's threads would queue for the GIL between such brief steps on fewer entries.
        most = self.backend.entries * (2 if block.xp is np else 1)
        if not block.by_rows:
            # With room for the line that ends a run, which then mostly stays within one tile.
            return self.backend.each(of_columns, block.runs(most * 7 // 8))
        pieces = spans(len(block.data), most)
        return self.backend.each(lambda entries: work(entries, block.indices[entries]), pieces)


class RowMapper(SparseMapper):
    """Needs CSR."""

    map: UnitNorm

    def _map_parts(self, block: SparseBlock, out: Array, check: bool) -> list[Flags]:
        def work(padding: Padding) -> Flags:
            values = padding.gather(block.data, 0.0)
            padded = values[:, :, None]
            flags = self.backend.dense.apply(self.map, padded, padded, check)
            padding.scatter(values, out)
            return flags

        return self.backend.each_padded(work, block)


class LookupMapper(SparseMapper):
    """Needs CSC."""

    map: Quantile

    def _map_parts(self, block: SparseBlock, out: Array, check: bool) -> list[Flags]:
        def work(padding: Padding) -> Flags:
            values = padding.gather(block.data, np.nan)
            some, padded = self.map.take(move(padding.lines, None)), values[None]
            flags = self.backend.dense.apply(some, padded, padded, check)
            padding.scatter(values, out)
            return flags

        return self.backend.each_padded(work, block, overhead=len(self.map.quantiles))
