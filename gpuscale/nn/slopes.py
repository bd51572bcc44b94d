"""Gradients for a route that autograd cannot see into: one product with the map's derivative."""

from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from gpuscale.backends.torch.mapping import broadcastable, holding_dtype
from gpuscale.backends.torch.ops import OPS
from gpuscale.backends.torch.sweeps import Route
from gpuscale.maps.base import Table


def has_slope(map: Any) -> bool:
    """Whether the map is pointwise, with no bound in its way."""
    is_free = map.family == "pointwise" and map.soft_clip is None
    return is_free and (map.clip is None or map.inverse)


def with_slope(
    route: Route, map: Any, table: Table, x: Tensor, axis: int, result: torch.dtype, is_fixed: bool
) -> Route:
    """The route, with gradients for tensors like x. `is_fixed` says that the table won't change."""
    dtype, rows = holding_dtype(x.dtype, result), broadcastable(table, x.ndim - 1 - axis)
    if not map.is_linear:
        return lambda x: _Sloped.apply(
            x, route, lambda x: map.slope_at(OPS, x.double(), rows), True
        )

    def slope() -> Tensor:
        return cast(Tensor, map.slope_at(OPS, None, rows)).to(dtype)

    current = cache(slope) if is_fixed else slope
    return lambda x: _Sloped.apply(x, route, lambda _: current(), False)


class _Sloped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, route: Route, slope_at: Route, is_curved: bool) -> Tensor:
        context.slope, context.slope_at, context.is_curved = slope_at(x), slope_at, is_curved
        if is_curved:
            context.save_for_backward(x)
        return route(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        slope = context.slope
        # A second derivative needs the slope's own steps recorded.
        if context.is_curved and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            slope = context.slope_at(*context.saved_tensors)
        return gradient * slope, None, None, None
