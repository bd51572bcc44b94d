"""Scratch arrays that each thread reuses from tile to tile.

The allocator hands a freed temporary of a tile's size back to the system, and the page faults of
taking it again cost more than the arithmetic on it.
"""

import math
import threading

import numpy as np
from numpy.typing import DTypeLike

LARGEST_KEPT = 8 << 20
"""Bytes. A larger array is not a tile, and is freed as usual."""

CACHE_LINE = 64
_kept = threading.local()


def scratch(slot: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An uninitialised array, valid until this thread asks for the same slot again.

    Slots are shared by all passes, which bounds the memory that a thread keeps.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > LARGEST_KEPT:
        return np.empty(shape, dtype)
    memory = getattr(_kept, slot, None)
    if memory is None or len(memory) < size:
        # From the start of a cache line, or every AVX-512 load would straddle two.
        memory = np.empty(size + CACHE_LINE, np.uint8)
        memory = memory[-memory.ctypes.data % CACHE_LINE :]
        setattr(_kept, slot, memory)
    return np.ndarray(shape, dtype, memory)
