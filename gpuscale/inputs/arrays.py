"""Readers for NumPy and CuPy arrays, masked arrays, and whatever NumPy can convert."""

from functools import cached_property
from typing import Any

import numpy as np

from gpuscale.floats import FLOAT64
from gpuscale.inputs.base import Data, InputOptions, is_instance
from gpuscale.inputs.dense import Dense, float_dtype
from gpuscale.inputs.integers import is_wide
from gpuscale.typing import Array


def numeric(array: Array) -> Array:
    """The array in a dtype that the backends read; itself if it has one."""
    dtype = array.dtype
    if dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    if dtype.kind in "mM":
        raise ValueError(
            f"{dtype} values cannot be scaled: convert them to numbers in a unit of your choice."
        )
    if dtype.kind in "fiub" and dtype.itemsize <= 8:
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    return array if dtype.name == "bfloat16" else array.astype(FLOAT64)


class Masked(Dense):
    """Masked values count as missing, and stay masked."""

    def __init__(self, original: np.ma.MaskedArray, options: InputOptions) -> None:
        self.stored = original.filled(0)
        array = numeric(self.stored)
        array = array.astype(float_dtype(array.dtype))
        np.copyto(array, array.dtype.type(np.nan), where=original.mask)
        super().__init__(original, options, array)

    def can_overwrite(self) -> bool:
        return False

    def new_output(self) -> tuple[Any, Array]:
        _, out = super().new_output()
        return np.ma.MaskedArray(out, self.original.mask.copy()), out

    def _has_wide_integers(self) -> bool:
        return is_wide(self.stored.dtype)

    def _stored_column(self, column: int) -> Array:
        return self.as_block(self.stored)[:, column][~np.isnan(super()._stored_column(column))]


def read_array(X: Any, options: InputOptions) -> Data | None:
    if isinstance(X, np.ndarray):
        if type(X) is not np.ndarray:
            if isinstance(X, np.ma.MaskedArray):
                return Masked(X, options)
            if isinstance(X, np.matrix):
                raise TypeError("np.matrix is not supported. Convert it with np.asarray.")
        return read_array_like(X, options)
    if is_instance(X, "cupy", "ndarray"):
        return Dense(X, options, numeric(X))
    return None


def read_array_like(X: Any, options: InputOptions) -> Data:
    return _Converted(X, options)


class _Converted(Dense):
    """Host data, whose array may be a conversion of the original rather than a view of it."""

    def __init__(self, original: Any, options: InputOptions) -> None:
        values = np.asarray(original)
        self.stored_dtype = values.dtype
        super().__init__(original, options, numeric(values))

    def can_overwrite(self) -> bool:
        same = isinstance(self.original, np.ndarray) and self.stored_dtype == self.array.dtype
        return same and super().can_overwrite()

    def _has_wide_integers(self) -> bool:
        # Python's integers become floats beside a float, or beyond 64 bits.
        return isinstance(self.original, list | tuple) or is_wide(self.stored_dtype)

    def _stored_column(self, column: int) -> Array:
        stored = self.array if is_wide(self.array.dtype) else self._objects
        return self.as_block(stored)[:, column]

    @cached_property
    def _objects(self) -> np.ndarray:
        return np.asarray(self.original, object)
