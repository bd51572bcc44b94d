"""Joining small batches, so that an op is called once for many of them.

A buffer holds copies, because a loader may write its next batch over the last one. It takes
blocks of one library, dtype and device, and must be used in the scope of their `Data`.
"""

from dataclasses import replace

import numpy as np

from gpuscale.backends.arrays import beside, namespace
from gpuscale.backends.cpu.tiles import LARGE_TILE
from gpuscale.backends.sparse.block import SparseBlock
from gpuscale.sources.pieces import copy_rows, row_count
from gpuscale.typing import Array


def size_of(block: Array | SparseBlock) -> int:
    """The room that a block takes in a buffer: its stored values, and one a row if it is sparse."""
    return len(block.data) + block.shape[0] if isinstance(block, SparseBlock) else int(block.size)


class DenseBuffer:
    """Joins blocks as the rows of one row-major block."""

    def __init__(self, like: Array, capacity: int) -> None:
        self.size = 0
        self._features = features = like.shape[1]
        with beside(like):
            self._matrix = namespace(like).empty((capacity // features, features), like.dtype)

    def append(self, block: Array) -> None:
        outer, features, inner = block.shape
        start = self.size // features
        place = self._matrix[start : start + row_count(block)].reshape(outer, inner, features)
        copy_rows(place.transpose(0, 2, 1), block, LARGE_TILE // 2)
        self.size += block.size

    def append_matrix(self, matrix: np.ndarray) -> bool:
        """`append` for a few host rows that were not read as a block. False if they do not fit."""
        size, start = matrix.size, self.size // self._features
        place = self._matrix[start : start + len(matrix)]
        if size > LARGE_TILE or place.shape != matrix.shape or place.dtype != matrix.dtype:
            return False
        place[...] = matrix
        self.size += size
        return True

    def take(self) -> Array:
        """Empty the buffer. The block of its rows is valid until the next `append`."""
        rows, self.size = self.size // self._features, 0
        return self._matrix[:rows, :, None]


class SparseBuffer:
    """Joins sparse blocks as the rows of one CSR block."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[SparseBlock] = []

    def append(self, block: SparseBlock) -> None:
        block = block.compressed(by_rows=True)
        copies = {name: getattr(block, name).copy() for name in ("data", "indices", "indptr")}
        self._blocks.append(replace(block, **copies))
        self.size += size_of(block)

    def take(self) -> SparseBlock:
        """Empty the buffer."""
        blocks, self._blocks, self.size = self._blocks, [], 0
        first, join = blocks[0], blocks[0].xp.concatenate
        indices = join([block.indices for block in blocks])
        lengths = join([first.indptr[:1], *(b.indptr[1:] - b.indptr[:-1] for b in blocks)])
        return replace(
            first,
            data=join([block.data for block in blocks]),
            indices=indices,
            indptr=lengths.cumsum(dtype=indices.dtype),
            shape=(len(lengths) - 1, first.shape[1]),
        )
