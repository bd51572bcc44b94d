"""Joining small batches, so that an op is called once for many of them."""

from gpuscale.backends.arrays import beside, home_of, namespace
from gpuscale.sources.pieces import copy_rows, row_count
from gpuscale.typing import Array


class RowBuffer:
    """Copies of blocks of one dtype and device, as the rows of one row-major block."""

    def __init__(self, like: Array, values: int) -> None:
        features = like.shape[1]
        with beside(like):
            self._array = namespace(like).empty((values // features, features), like.dtype)
        self.rows = 0

    def suits(self, block: Array) -> bool:
        return block.dtype == self._array.dtype and home_of(block) == home_of(self._array)

    def has_room(self, block: Array) -> bool:
        return self.rows + row_count(block) <= len(self._array)

    def append(self, block: Array) -> None:
        outer, features, inner = block.shape
        start, self.rows = self.rows, self.rows + outer * inner
        place = self._array[start : self.rows].reshape(outer, inner, features)
        copy_rows(place.transpose(0, 2, 1), block)

    def take(self) -> Array:
        """Empty the buffer. The block of its rows is valid until the next `append`."""
        rows, self.rows = self.rows, 0
        return self._array[:rows, :, None]
