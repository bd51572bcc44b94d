"""Any map's careful formula in torch's own operators, for autograd, compilers and exporters.

Numbers come from the table alone. Only the map's kind and options are read, so the table may be
the buffers of a layer, which a compiled graph takes as inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuscale.backends.torch import quantile
from gpuscale.backends.torch.bridge import NUMPY_DTYPES, float_dtype
from gpuscale.backends.torch.constants import Constant
from gpuscale.backends.torch.ops import OPS
from gpuscale.floats import FLOAT32, fits_float32
from gpuscale.maps import Map
from gpuscale.maps.base import Table

_NAMES = {dtype: numpy_dtype.name for dtype, numpy_dtype in NUMPY_DTYPES.items()}
_FIT_FLOAT32 = tuple(dtype for dtype, each in NUMPY_DTYPES.items() if fits_float32(each))


def holding_dtype(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """Float32 if it holds every value of both dtypes, and else float64."""
    return torch.float32 if source in _FIT_FLOAT32 and result in _FIT_FLOAT32 else torch.float64


def precision_of(map: Map, source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The narrowest dtype in which the careful formula meets the tolerance, for these values."""
    if map.inverse and not map.is_linear:
        return torch.float64  # These magnify the rounding of their first steps.
    precision = map.precision(NUMPY_DTYPES[source], NUMPY_DTYPES[result])
    return torch.float32 if precision == FLOAT32 else torch.float64


def apply_any(map: Any, table: Table, x: Tensor, axis: int, result: torch.dtype) -> Tensor:
    """`apply` for a table that may change. Ranks and norms alone suit float32 at any values."""
    narrow = holding_dtype(x.dtype, result)
    if map.family != "pointwise" and not map.inverse:
        return apply(map, table, x, axis, narrow).to(result)
    if narrow == torch.float32 and is_straight(map):
        rows = broadcastable(table, x.ndim - 1 - axis)
        z: Tensor = map.by_products(OPS, x.double(), rows)
        return z.to(result)
    return apply(map, table, x, axis, torch.float64).to(result)


def is_straight(map: Any) -> bool:
    """Whether the map is affine, up to a hard clip."""
    return map.is_linear and map.soft_clip is None


def apply(map: Any, table: Table, x: Tensor, axis: int, precision: torch.dtype) -> Tensor:
    """The mapped tensor, in that precision. Features lie along `axis`."""
    if x.ndim == 1:
        return apply(map, table, x.unsqueeze(1), 1, precision).squeeze(1)
    source, x, last = _NAMES[x.dtype], x.to(precision), x.ndim - 1
    if map.family == "lookup":
        formula = quantile.value_at if map.inverse else quantile.rank
        return formula(x.transpose(axis, last), table, map.normal, source).transpose(axis, last)
    if map.family == "pointwise":
        z: Tensor = map.evaluate(OPS, x, broadcastable(table, last - axis), source)
    else:
        z = map.evaluate(OPS, x, axis)
    return z


def broadcastable(table: Table, later_axes: int) -> Table:
    """The rows, for a tensor with that many axes after its features."""
    # Not even a single number stays a scalar, which ONNX drops if it is nearly 0 or 1.
    ones = [1] * later_axes
    return {
        name: row.reshape([*(row.shape or [1]), *ones]) if later_axes or not row.ndim else row
        for name, row in table.items()
    }


def frozen(map: Map, x: Tensor, axis: int, result: torch.dtype) -> Callable[[Tensor], Tensor]:
    """`apply` for tensors like x, with a copy of the map's own numbers."""
    hold = Constant.of if torch.onnx.is_in_onnx_export() else partial(torch.tensor, device=x.device)
    table = {name: hold(row) for name, row in map.table().items()}
    precision = precision_of(map, x.dtype, result)
    return lambda x: apply(map, table, x, axis, precision).to(result)


def apply_once(map: Map, x: Tensor, axis: int) -> Tensor:
    """`apply` for a caller that keeps no table, with the output's dtype."""
    return frozen(map, x, axis, float_dtype(x.dtype))(x)
