"""The eager routes as one operator, for `torch.compile`.

A graph's own formula must suit any values, and so computes in float64, at three times the cost.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpuscale.nn.compiled import can_use_operator
from gpuscale.nn.windows.eager import input_gradient, unrecorded
from gpuscale.nn.windows.operators import Job, stats_dtype
from gpuscale.nn.windows.stats import WindowStats

FEW_VALUES = 1 << 12
"""Below this many, float64 costs less than leaving the graph."""


def by_one_operator(x: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor, WindowStats] | None:
    """With the statistics held fixed. None where the formula has to serve."""
    if not can_use_operator(x) or statically_known_true(x.numel() < FEW_VALUES):
        return None
    z, stats = torch.ops.gpuscale.scale_windows.default(x, mask, *job)
    return z, WindowStats(*stats.detach().unbind())


def _scale_windows(
    x: Tensor, mask: Tensor | None, method: str, dims: list[int], eps: float, result: torch.dtype
) -> tuple[Tensor, Tensor]:
    z, stats = unrecorded(x.detach(), mask, Job(method, tuple(dims), eps, result))
    # The compiled code relies on the strides of `_outputs_for`.
    if z.stride() != x.stride() and z.stride() != torch.empty_like(x, device="meta").stride():
        z = torch.empty_like(x, dtype=result).copy_(z)
    parts: Any = stats
    return z, torch.stack(parts).contiguous()


def _outputs_for(
    x: Tensor, mask: Tensor | None, method: str, dims: list[int], eps: float, result: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = [1 if axis in dims else length for axis, length in enumerate(x.shape)]
    stats = x.new_empty([len(WindowStats._fields), *shape], dtype=stats_dtype(x))
    return torch.empty_like(x, dtype=result), stats


def _save_statistics(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
    stats: Any = WindowStats(*context.saved_tensors[0].detach())
    return input_gradient(gradient, stats.scale, stats.scale_excess), *[None] * 5


_NAME, _LIBRARY = "gpuscale::scale_windows", torch.library.Library("gpuscale", "FRAGMENT")
_LIBRARY.define(
    "scale_windows(Tensor x, Tensor? mask, str method, int[] dims, float eps, ScalarType result) "
    "-> (Tensor, Tensor)"
)
_LIBRARY.impl("scale_windows", _scale_windows, "CompositeExplicitAutograd")
torch.library.register_fake(_NAME, _outputs_for, lib=_LIBRARY)
torch.library.register_autograd(_NAME, _backward, setup_context=_save_statistics, lib=_LIBRARY)
