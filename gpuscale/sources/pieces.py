"""Cutting a block into pieces of bounded size, on the host or on a device."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from gpuscale.backends.arrays import beside
from gpuscale.backends.cpu.threads import run
from gpuscale.typing import Array

Index: TypeAlias = tuple[slice, slice, slice]


def row_count(block: Array) -> int:
    return int(math.prod(block.shape) // block.shape[1])


def cut(shape: tuple[int, ...], values: int) -> Iterator[Index]:
    """Runs of whole rows, each of at most `values` values or one row; the first is the largest."""
    outer, features, inner = shape
    rows = max(values // features, 1)
    outer_step = max(rows // inner, 1)
    for i in range(0, outer, outer_step):
        for j in range(0, inner, rows):
            yield slice(i, i + outer_step), slice(None), slice(j, j + rows)


def copy_rows(target: Array, block: Array, values: int) -> None:
    """Copy between blocks of any strides; on the host, in threads, `values` at a time."""

    def copy(index: Index) -> None:
        target[index] = block[index]

    if isinstance(block, np.ndarray):
        run(copy, list(cut(block.shape, values)))
    else:
        with beside(block):
            target[...] = block
