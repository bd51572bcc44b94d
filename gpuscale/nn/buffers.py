"""Float64 buffers that follow a module's moves, but not its casts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


class Float64Buffers(torch.nn.Module):
    """A base for modules whose statistics `.half()` or `to_empty()` would otherwise ruin."""

    _buffers: dict[str, Any]
    was_emptied = False
    """Whether the buffers came back from the meta device, as NaN, and may still hold that."""

    @torch.inference_mode(False)  # A later load could not write to inference tensors.
    def hold(self, values: Mapping[str, Any], device: torch.device | None = None) -> None:
        """Make copies of these the only buffers: in place where possible, for captured graphs.

        They start on torch's default device, or on the CPU where that would lose their values.
        """
        if device is None and self._buffers:
            device = next(iter(self._buffers.values())).device
        elif device is None:
            default = torch.empty(0)
            device = torch.device("cpu") if default.is_meta else default.device
        earlier = dict(self._buffers)
        self._buffers.clear()
        for name, value in values.items():
            new = torch.from_numpy(np.array(value, np.float64, order="C")).to(device)
            old = earlier.get(name)
            fits = old is not None and _kind_of(old) == _kind_of(new)
            self.register_buffer(name, earlier[name].copy_(new) if fits else new)
        self.was_emptied = False

    def require_float64(self) -> None:
        for name, buffer in self._buffers.items():
            if buffer.dtype != torch.float64:
                raise RuntimeError(
                    f"The buffer {name!r} was cast from float64 to {buffer.dtype}, which ruins "
                    "statistics. With FSDP, leave buffer_dtype unset."
                )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assigning to a buffer comes through here too."""
        super().register_buffer(name, tensor if tensor is None else tensor.double(), persistent)

    def reset_parameters(self) -> None:
        """FSDP calls this after `to_empty`, which leaves these buffers as they were."""

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast and move comes through here. Only the device of the result is taken."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, buffer in self._buffers.items():
            device = fn(buffer).device
            if buffer.is_meta and device.type != "meta":
                buffer, self.was_emptied = torch.full_like(buffer, math.nan, device=device), True
            self._buffers[name] = buffer.to(device)
        return self

    @torch.inference_mode(False)
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        for name, buffer in self._buffers.items():
            if buffer.is_inference():
                self._buffers[name] = buffer.clone()


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
