"""`maps.Quantile` in torch. Features are on the last axis."""

import math

import torch
from torch import Tensor

from gpuscale.backends.torch.ops import OPS, exactly, is_traced
from gpuscale.maps.base import Table
from gpuscale.maps.quantile import (
    NORMAL_LIMIT,
    NORMAL_TAIL,
    blend,
    knots_of,
    normal_score,
    rank_among,
)


def rank(x: Tensor, table: Table, normal: bool, source: str) -> Tensor:
    """Rows of the table beyond its `levels` repeat the top quantile, and so change nothing."""
    if x.dtype == getattr(torch, source):  # `knots_of`, in fewer sweeps of the table.
        largest = torch.finfo(x.dtype).max
        quantiles = OPS.clip(table["quantiles"].to(x.dtype), -largest, largest)
    else:
        quantiles = knots_of(OPS, table["quantiles"], source, x.dtype)
    if not is_traced():
        quantiles = quantiles.T.contiguous().T  # Once, for both searches.
    top = (table["levels"].round() - 1).to(x.dtype)
    last = top.clip(min=1)
    start = OPS.count_below(quantiles, x.detach(), or_equal=False)
    stop = OPS.count_below(quantiles, x.detach(), or_equal=True)
    level = (stop - 1).clip(0, int(quantiles.shape[0]) - 2)
    ends = quantiles[0], quantiles[-1]
    neighbours = OPS.take(quantiles, level), OPS.take(quantiles, level + 1)
    ties = stop - start > 1, (start + stop - 1).to(x.dtype) * 0.5
    below, above = rank_among(OPS, x, ends, neighbours, level, ties, last if normal else top, last)
    z = precise_normal_score(below, above, last) if normal else below / last
    return torch.where(x.isnan() | quantiles[0].isnan(), math.nan, z)


def precise_normal_score(below: Tensor, above: Tensor, last: Tensor) -> Tensor:
    z = normal_score(OPS, below, above, last)
    if z.dtype != torch.float64:
        return z
    # One step of Halley's method takes float32's accuracy to float64's.
    low = below < above
    a = torch.where(low, -z, z)
    tail = (torch.where(low, below, above) / last).clip(min=NORMAL_TAIL / 2)
    step = (OPS.normal_tail(a) - tail) * torch.exp(a * a * 0.5) * math.sqrt(2 * math.pi)
    a = (a + step / (1 - a * step * 0.5)).clip(max=exactly([NORMAL_LIMIT], a)[0])
    return torch.where(low, -a, a)


def value_at(z: Tensor, table: Table, normal: bool, source: str) -> Tensor:
    """The inverse, in float64: a float32 rank would be too coarse beside a wide gap."""
    quantiles, last = table["quantiles"], table["levels"].round() - 1
    # The score of a column's maximum, as z was rounded.
    limit = OPS.rounded(z.new_zeros(1) + exactly([NORMAL_LIMIT], z)[0], source)
    missing = z.isnan()
    z = torch.where(missing, 0.0, z)
    position = (normal_share(z, limit) if normal else z.clip(0, 1)) * last
    level = position.detach().to(torch.int64)
    above = (level + 1).clip(max=int(quantiles.shape[0]) - 1)
    lower, upper = OPS.take(quantiles, level), OPS.take(quantiles, above)
    x = blend(OPS, lower, upper, position - level.double())
    return torch.where(missing, math.nan, x)


def normal_share(z: Tensor, limit: Tensor) -> Tensor:
    low = z < 0
    a = torch.where(low, -z, z)
    inside = a < limit
    tail = torch.where(inside, OPS.normal_tail(torch.where(inside, a, 0.0)), 0.0)
    return torch.where(low, tail, 1 - tail)
