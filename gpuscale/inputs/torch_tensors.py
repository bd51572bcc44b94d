"""torch tensors: read where they lie, on torch's stream, into outputs that torch allocates."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from gpuscale.backends.base import Flags
from gpuscale.backends.dispatch import require_cupy
from gpuscale.backends.torch.bridge import NUMPY_DTYPES, as_torch, float_dtype, host_view
from gpuscale.backends.torch.mapping import apply_once
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.dense import Dense
from gpuscale.maps import Map
from gpuscale.typing import Array


def _view(tensor: torch.Tensor) -> Array:
    if tensor.layout != torch.strided:
        raise TypeError(f"{tensor.layout} tensors cannot be scaled: call to_dense() first.")
    if not tensor.is_cuda:
        return host_view(tensor)
    # A bare capsule skips DLPack's exchange of events: the work goes on torch's own stream.
    return require_cupy().from_dlpack(torch.to_dlpack(tensor))


class TorchTensor(Dense):
    def __init__(
        self, original: torch.Tensor, options: InputOptions, result: torch.dtype | None = None
    ) -> None:
        self.float_dtype = result or float_dtype(original.dtype)
        super().__init__(original, options, _view(original.detach().resolve_neg()))

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self.float_dtype]

    def can_overwrite(self) -> bool:
        tensor = self.original
        return not (tensor.requires_grad or tensor.is_neg()) and super().can_overwrite()

    def scope(self) -> AbstractContextManager[Any]:
        tensor = self.original
        return as_torch(tensor.get_device()) if tensor.is_cuda else super().scope()

    def new_output(self) -> tuple[Any, Array]:
        tensor = self.original
        out = torch.empty_permuted(
            tensor.shape, self.order, dtype=self.float_dtype, device=tensor.device
        )
        return out, _view(out)

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        tensor = self.original
        if tensor.requires_grad and torch.is_grad_enabled():
            # The backend raises and warns as for any input; torch's operators record the graph.
            flags = super().apply(map, copy, check)[1] if check else Flags.NONE
            return apply_once(map, tensor, self.axis), flags
        result, flags = super().apply(map, copy, check)
        if result is tensor:
            # A graph that saved the old values must notice that they are gone.
            torch.autograd.graph.increment_version(tensor)
        return result, flags
