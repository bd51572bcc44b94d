"""A pointwise map's quick form on CPU tensors that need no gradient, in torch's own threads."""

import numpy as np
import torch
from torch import Tensor

from gpuscale.backends.torch.bridge import NUMPY_DTYPES
from gpuscale.formulas import Ops
from gpuscale.maps import Pointwise
from gpuscale.maps.quick import Sweeps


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
