"""What scaling modules share: the dtype of their output, and the checks of a call."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from gpuscale.backends.torch.bridge import float_dtype
from gpuscale.backends.torch.ops import is_untraced
from gpuscale.nn.buffers import Float64Buffers

HALVES = (torch.float16, torch.bfloat16)


class ScalingModule(torch.nn.Module):
    """Remembers a cast to half precision, which applies to its output alone."""

    _modules: dict[str, Any]

    def __init__(self, scaler_name: str, invert: bool) -> None:
        super().__init__()
        self.scaler_name, self.invert = scaler_name, bool(invert)
        self._half: torch.dtype | None = None

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"The {self.scaler_name} layer takes a torch.Tensor, not {type(x).__name__}."
            )
        own = float_dtype(x.dtype)
        if not self.invert:
            return self._half or own
        return torch.float32 if own in HALVES and (self._half or is_autocast(x)) else own

    def _require_values(self, holder: Float64Buffers, x: Tensor) -> None:
        """Raise unless the holder's buffers have statistics, on the device of x."""
        first = next(iter(holder._buffers.values()))
        if x.device != first.device and not x.is_meta:
            raise RuntimeError(
                f"The input is on {x.device}, but the {self.scaler_name} layer is on "
                f"{first.device}: move it with .to(device)."
            )
        # A distributed checkpoint or a broadcast fills buffers in place, unannounced.
        if holder.was_emptied and not x.is_meta:
            if not is_untraced(x):
                torch._assert_async(~first.isnan().any(), self._unfitted_message())
            elif first.isnan().any():
                raise NotFittedError(self._unfitted_message())
            else:
                holder.was_emptied = False

    def _unfitted_message(self) -> str:
        return (
            f"This {self.scaler_name} layer is not fitted yet, or lost its statistics on the meta "
            "device: fit the scaler before to_torch(), or call load_state_dict()."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(torch.empty(0, dtype=self._half or torch.float32, device="cpu")).dtype
        self._half = dtype if dtype in HALVES else None
        return super()._apply(fn, recurse)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile the {self.scaler_name} layer, whose formulas use "
            "more of Python than TorchScript has. Use torch.export.export, torch.compile or "
            "torch.jit.trace."
        )


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
