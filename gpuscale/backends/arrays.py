"""Where a NumPy or CuPy array lives, and moving it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuscale.typing import Array


def home_of(array: Array) -> int | None:
    """The GPU that holds an array, or None for the host."""
    return None if isinstance(array, np.ndarray) else int(array.device.id)


def namespace(array: Array) -> Any:
    """NumPy or CuPy, whichever the array belongs to."""
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


def beside(array: Array) -> AbstractContextManager[Any]:
    """Makes the array's GPU current: CuPy allocates and launches on the current one."""
    return nullcontext() if isinstance(array, np.ndarray) else array.device


def move(array: Array, gpu: int | None) -> Array:
    """The array on the given GPU or on the host; itself if it is there already."""
    home = home_of(array)
    if home == gpu:
        return array
    if gpu is None:
        return array.get(order="A")
    import cupy

    with cupy.cuda.Device(gpu):
        return cupy.asarray(array) if home is None else array.copy(order="A")
