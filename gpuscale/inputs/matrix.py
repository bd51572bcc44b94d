"""A fast path for the commonest input, where a small transform is mostly Python's time."""

import sys
from typing import Any

import numpy as np

from gpuscale.backends.base import Mapper
from gpuscale.backends.dispatch import backend_for, choose
from gpuscale.floats import FLOAT32, FLOAT64
from gpuscale.maps import Map
from gpuscale.typing import Array

_FLOATS = frozenset([np.dtype(np.float16), FLOAT32, FLOAT64])


class MatrixTransform:
    """Maps a row-major float matrix of NumPy's or CuPy's, where it lives, into a new one."""

    def __init__(self, map: Map, n_features: int | None, device: str) -> None:
        self._map, self._n_features, self._device = map, n_features, device
        self._on_gpu: dict[tuple[int, np.dtype[Any]], Mapper] = {}
        """Where a GPU's data runs does not depend on its size, so that is decided once."""

    def run(self, X: Any, check: bool) -> Array | None:
        """None means that the general path is needed: X is of another kind, or has a fault."""
        kind, cupy = type(X), sys.modules.get("cupy")
        if kind is not np.ndarray and kind is not getattr(cupy, "ndarray", None):
            return None
        shape, dtype = X.shape, X.dtype
        if not (
            len(shape) == 2
            and self._n_features in (shape[1], None)
            and 0 not in shape
            and dtype in _FLOATS
            and X.flags.c_contiguous
        ):
            return None
        if kind is np.ndarray:
            mapper = self._prepare(X, None)
            out = np.empty(shape, dtype)
            return None if not mapper or mapper(X[..., None], out[..., None], check) else out
        gpu = X.data.device_id
        mapper = self._on_gpu.get((gpu, dtype)) or self._prepare(X, gpu)
        if not mapper or gpu != cupy.cuda.runtime.getDevice():  # type: ignore[union-attr]
            return None
        self._on_gpu[gpu, dtype], out = mapper, kind(shape, dtype)
        # The CUDA backend takes a matrix as it is, because CuPy's views are slow to make.
        return None if mapper(X, out, check) else out

    def _prepare(self, X: Array, home: int | None) -> Mapper | None:
        """None if the work is to be done elsewhere."""
        if choose(self._device, home, X.nbytes, self._map.cost) != home:
            return None
        return backend_for(home).prepare(self._map, X.dtype, X.dtype, home)
