"""The short way for the commonest input, where a small transform is mostly Python's time."""

import sys
from typing import Any

import numpy as np

from gpuscale.backends.dispatch import backend_for, choose
from gpuscale.floats import FLOAT32, FLOAT64
from gpuscale.maps import Map
from gpuscale.typing import Array

_FLOATS = frozenset([np.dtype(np.float16), FLOAT32, FLOAT64])


def apply_to_matrix(
    map: Map, X: Any, n_features: int | None, device: str, check: bool
) -> Array | None:
    """Map a row-major float matrix of NumPy's or CuPy's, where it lives, into a new one.

    None means that the general way is needed: X is something else, or there is a fault to word.
    """
    kind = type(X)
    if kind is np.ndarray:
        home = None
    else:
        cupy = sys.modules.get("cupy")
        if cupy is None or kind is not getattr(cupy, "ndarray", None):
            return None
        home = X.data.device_id
        if home != cupy.cuda.runtime.getDevice():
            return None
    shape, dtype, nbytes = X.shape, X.dtype, X.nbytes
    if not (
        nbytes
        and len(shape) == 2
        and n_features in (shape[1], None)
        and dtype in _FLOATS
        and X.flags.c_contiguous
        and choose(device, home, nbytes, map.cost) == home
    ):
        return None
    out = kind(shape, dtype)
    # The CUDA backend takes a matrix as it is, because CuPy's views are slow to make.
    blocks = (X[..., None], out[..., None]) if home is None else (X, out)
    flags = backend_for(home).apply(map, *blocks, check)
    return None if flags else out
