"""Finds the reader for a user's object that is in memory."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.inputs.arrays import read_array, read_array_like
from gpuscale.inputs.base import Data, InputOptions
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.frames import read_frame
from gpuscale.inputs.sparse import read_sparse
from gpuscale.inputs.tensors import read_tensor
from gpuscale.typing import Array

READERS: list[Callable[[Any, InputOptions], Data | None]] = [
    read_array,
    read_sparse,
    read_tensor,
    read_frame,
]
"""Tried in order. Each returns None for what is not its kind, and imports no library to tell."""


def read(X: Any, options: InputOptions) -> Data:
    if isinstance(X, Data):
        return X
    if hasattr(type(X), "__dask_graph__") and X.__dask_graph__() is not None:
        raise TypeError(
            f"A batch, weights or a parameter must be in memory, and this {type(X).__name__} is "
            "lazy. Give a Dask collection to fit as X, or compute it."
        )
    for reader in READERS:
        data = reader(X, options)
        if data is not None:
            return data
    return read_array_like(X, options)


def as_array(values: Any) -> Array:
    """Dense values of any supported kind as a NumPy or CuPy array."""
    data = read(values, InputOptions("gpuscale"))
    if not isinstance(data, Dense):
        raise TypeError(f"Expected values in memory, got {type(values).__name__}.")
    if not isinstance(data.array, np.ndarray):
        with data.scope():  # The array leaves its owner's stream here.
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    return data.array


def host_array(values: Any) -> np.ndarray:
    """Numbers of any supported kind, a lone one included, as a NumPy array."""
    return np.asarray(move(as_array(values if np.ndim(values) else [float(values)]), None))
