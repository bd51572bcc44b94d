"""Other libraries' arrays, seen through DLPack or `__cuda_array_interface__` without a copy."""

from typing import Any

import numpy as np

from gpuscale.backends.base import Flags
from gpuscale.backends.dispatch import require_cupy
from gpuscale.inputs.arrays import numeric
from gpuscale.inputs.base import Data, InputOptions, is_instance
from gpuscale.inputs.dense import Dense
from gpuscale.maps import Map
from gpuscale.typing import Array

DLPACK_CUDA = (2, 13)
"""DLPack's codes for device memory and managed memory."""


class Foreign(Dense):
    """An array that is only read. It comes back as its own kind if it names an array namespace."""

    def can_overwrite(self) -> bool:
        return False

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        out, flags = super().apply(map, copy, check)
        if not check and not isinstance(out, np.ndarray):
            # The owner does not know our stream, and may reuse its memory once we return.
            require_cupy().cuda.get_current_stream(out.device.id).synchronize()
        return self._hand_back(out), flags

    def _hand_back(self, out: Array) -> Any:
        if hasattr(self.original, "__array_namespace__"):
            return self.original.__array_namespace__().from_dlpack(out)
        return out


class JaxArray(Foreign):
    def __init__(self, original: Any, options: InputOptions) -> None:
        import jax

        if isinstance(original, jax.core.Tracer):
            raise TypeError(
                f"{options.estimator} cannot read an array that JAX is tracing: call it outside "
                "jit, grad and vmap."
            )
        on_gpu = any(device.platform == "gpu" for device in original.devices())
        view = require_cupy().from_dlpack(original) if on_gpu else np.asarray(original)
        super().__init__(original, options, numeric(view))

    @property
    def result_dtype(self) -> np.dtype[Any]:
        import jax

        return np.dtype(jax.dtypes.canonicalize_dtype(super().result_dtype))

    def _hand_back(self, out: Array) -> Any:
        import jax

        # NumPy's DLPack has no bfloat16.
        if isinstance(out, np.ndarray):
            return jax.device_put(out, self.original.sharding)
        return super()._hand_back(out)


def _view(X: Any) -> Array | None:
    if hasattr(X, "__dlpack_device__") and hasattr(X, "__dlpack__"):
        # DLPack has no nulls, so Arrow's arrays are left to the readers that know them.
        if hasattr(X, "__arrow_c_array__"):
            return None
        return (require_cupy() if X.__dlpack_device__()[0] in DLPACK_CUDA else np).from_dlpack(X)
    return require_cupy().asarray(X) if hasattr(X, "__cuda_array_interface__") else None


def read_tensor(X: Any, options: InputOptions) -> Data | None:
    if is_instance(X, "torch", "Tensor"):
        from gpuscale.inputs.torch_tensors import TorchTensor

        return TorchTensor(X, options)
    if is_instance(X, "jax", "Array"):
        return JaxArray(X, options)
    view = _view(X)
    return None if view is None else Foreign(X, options, numeric(view))
