"""Any map, applied to a tensor by torch's own operators.

Per-feature values come from the table alone. Only the map's kind and options are read, so the
table may be a buffer that a compiled graph takes as an input.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpuscale import formulas
from gpuscale.backends.torch import quantile
from gpuscale.backends.torch.bridge import NUMPY_DTYPES, float_dtype
from gpuscale.backends.torch.ops import OPS
from gpuscale.floats import FLOAT32
from gpuscale.maps import Affine, Log, Map, Power, Quantile, UnitNorm, edge_bits

_EDGE_BITS = {dtype: edge_bits(numpy_dtype) for dtype, numpy_dtype in NUMPY_DTYPES.items()}


def table_dtype(map: Map, source: torch.dtype) -> torch.dtype:
    """What a table's values are rounded to. Sources that agree on it share a table."""
    if isinstance(map, Quantile) and not map.inverse and source.is_floating_point:
        return source
    if map.inverse and not isinstance(map, Affine):
        return torch.float64  # These magnify the rounding of their first steps.
    precision = map.precision(NUMPY_DTYPES[source], NUMPY_DTYPES[float_dtype(source)])
    return torch.float32 if precision == FLOAT32 else torch.float64


def make_table(map: Map, rounding: torch.dtype, device: torch.device) -> Tensor:
    """`Map.table`, in the precision to compute in."""
    precision = NUMPY_DTYPES[torch.promote_types(rounding, torch.float32)]
    if isinstance(map, Quantile):
        table = map.table(precision, NUMPY_DTYPES[rounding])
    elif isinstance(map, Affine):
        output_range = np.tile(map.output_range(precision)[:, None], len(map.scale))
        table = np.concatenate([map.table(precision), output_range])
    elif isinstance(map, Log | Power):
        table = map.table(precision)
    else:
        table = np.empty(0, precision)
    return torch.tensor(table, device=device)


def apply(map: Map, table: Tensor, x: Tensor, axis: int) -> Tensor:
    """The mapped tensor, in the table's precision or above. Features lie along `axis`."""
    if x.ndim == 1:
        return apply(map, table, x.unsqueeze(1), 1).squeeze(1)
    if isinstance(map, Quantile):
        quantiles = table.expand(2, -1) if table.shape[0] == 1 else table
        formula = quantile.value_at if map.inverse else quantile.rank
        last = x.ndim - 1
        return formula(x.transpose(axis, last), quantiles, map.normal).transpose(axis, last)
    source, x = x.dtype, x.to(table.dtype)
    if isinstance(map, UnitNorm):
        return formulas.unit_norm(OPS, x, map.norm, axis)
    rows = table.reshape(*table.shape, *[1] * (x.ndim - 1 - axis)).unbind()
    if isinstance(map, Affine):
        return _affine(map, x, rows)
    if isinstance(map, Log):
        return (formulas.log_inverse if map.inverse else formulas.log)(OPS, x, rows)
    if map.inverse:
        return formulas.power_inverse(OPS, x, rows, _EDGE_BITS[source])
    return formulas.power(OPS, x, rows)


def _affine(map: Affine, x: Tensor, rows: Sequence[Tensor]) -> Tensor:
    """The output's range comes from the table too, where it is rounded so as not to overshoot."""
    shrink, center, center_low, scale, span, bias, lowest, highest = rows
    # Only statistics near the end of float64's range are shrunk.
    table = [shrink if x.dtype == torch.float64 else None, center, center_low, scale]
    stretched = (map.span, map.bias) != (1, 0)
    if map.inverse:
        return formulas.affine_inverse(OPS, (x - bias) / span if stretched else x, table)
    z = formulas.affine(OPS, x, table)
    z = z * span + bias if stretched else z
    return z if map.clip is None else z.clamp(lowest, highest)


def apply_once(map: Map, x: Tensor, axis: int) -> Tensor:
    """`apply` for a caller that keeps no table, with the output's dtype."""
    table = make_table(map, table_dtype(map, x.dtype), x.device)
    return apply(map, table, x, axis).to(float_dtype(x.dtype))
