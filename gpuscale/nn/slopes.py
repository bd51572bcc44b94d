"""Gradients for a plan that autograd cannot see into: one product with the map's derivative."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from gpuscale.backends.torch.mapping import broadcastable, holding_dtype
from gpuscale.backends.torch.ops import OPS
from gpuscale.costs import Cost
from gpuscale.maps.base import Table

Plan = Callable[[Tensor], Tensor]


def has_slope(map: Any) -> bool:
    """Whether the map is pointwise, with no bound in its way."""
    is_free = map.family == "pointwise" and map.soft_clip is None
    return is_free and (map.clip is None or map.inverse)


def with_slope(
    plan: Plan, map: Any, table: Table, x: Tensor, axis: int, result: torch.dtype, is_fixed: bool
) -> Plan:
    """The plan, differentiable for tensors like x. `is_fixed` says that the table never changes."""
    dtype, rows = holding_dtype(x.dtype, result), broadcastable(table, x.ndim - 1 - axis)
    if map.cost is not Cost.LIGHT:
        return lambda x: _Curved.apply(x, plan, lambda x: map.slope_at(OPS, x.double(), rows))

    def slope() -> Tensor:
        return cast(Tensor, map.slope(rows)).to(dtype)

    current = cache(slope) if is_fixed else slope
    return lambda x: _Straight.apply(x, plan, current())


class _Straight(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, plan: Plan, slope: Tensor) -> Tensor:
        context.slope = slope
        return plan(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


class _Curved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, plan: Plan, slope_at: Plan) -> Tensor:
        context.slope, context.slope_at = slope_at(x), slope_at
        context.save_for_backward(x)
        return plan(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A second derivative needs the slope's own steps recorded.
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        slope = context.slope_at(*context.saved_tensors) if is_recorded else context.slope
        return gradient * slope, None, None
