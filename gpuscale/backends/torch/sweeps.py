"""Quick forms on CPU tensors that need no gradient, in torch's own threads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuscale.backends.torch.bridge import NUMPY_DTYPES
from gpuscale.formulas import Ops
from gpuscale.maps import Pointwise
from gpuscale.maps.quick import Sweeps

SHORT_ROW = 256
"""Up to here the running sum in `vector_norm` is accurate enough."""


def quick_route(
    map: Any, x: Tensor, axis: int, result: torch.dtype, otherwise: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Maps tensors like x, and gives those with awkward values to `otherwise`."""
    quick: Callable[[Tensor], Tensor | None]
    if map.family == "pointwise":
        quick = TensorSweeps(map, x.dtype, result, axis, x.ndim)
    elif map.family == "row" and x.dtype == result and result.itemsize >= 4:
        quick = partial(_unit_norm, map.norm, axis)
    else:
        return otherwise
    return lambda x: otherwise(x) if (z := quick(x)) is None else z


def _unit_norm(norm: str, axis: int, x: Tensor) -> Tensor | None:
    if norm != "l2":
        size = (torch.sum if norm == "l1" else torch.amax)(x.abs(), axis, keepdim=True)
    elif x.shape[axis] <= SHORT_ROW and x.stride(axis) == 1:
        size = torch.linalg.vector_norm(x, 2, axis, True)
    else:
        size = (x * x).sum(axis, True).sqrt_()
    least, most = torch.aminmax(size)
    return x / size if least.item() >= 1e-15 and most.item() <= 1e18 else None


class _SweepOps(Ops):
    def scratch(self, slot: str, like: Tensor) -> Tensor:
        return torch.empty_like(like)


class TensorSweeps:
    """For tensors of `ndim` dimensions with their features along `axis`."""

    def __init__(
        self, map: Pointwise, source: torch.dtype, result: torch.dtype, axis: int, ndim: int
    ) -> None:
        stored = NUMPY_DTYPES[source]
        with np.errstate(all="ignore"):
            precision = map.precision(stored, NUMPY_DTYPES[result])
            form = map.quick_form(precision, stored.name)
            self._sweeps = sweeps = Sweeps(form, precision, _SweepOps(torch))

        def laid_out(row: np.ndarray) -> Tensor:
            shape = (-1, *[1] * (ndim - 1 - axis)) if row.ndim else ()
            return torch.tensor(row.reshape(shape), device="cpu")

        self._operands = [*(laid_out(operand) for operand in sweeps.operands)]
        self._lowest, self._highest = laid_out(sweeps.lowest), laid_out(sweeps.highest)
        self._trusted_everywhere = float(sweeps.lowest.max()), float(sweeps.highest.min())
        self._precision, self._result = self._lowest.dtype, result

    def __call__(self, x: Tensor) -> Tensor | None:
        """None if some value needs the careful formula."""
        if x.dtype != self._precision:
            x = x.to(self._precision)
        if not (self._sweeps.is_total or self._trusts(x)):
            return None
        z: Tensor = self._sweeps.run(self._operands, x, None)
        return z if self._result == self._precision else z.to(self._result)

    def _trusts(self, x: Tensor) -> bool:
        least, most = torch.aminmax(x)
        if (
            self._trusted_everywhere[0]
            <= least.item()
            <= most.item()
            <= self._trusted_everywhere[1]
        ):
            return True
        return not (x < self._lowest).logical_or_(x > self._highest).any()
