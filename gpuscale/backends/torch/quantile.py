"""`maps.Quantile` in torch. Features are on the last axis, and there are two levels or more."""

import math

import torch
from torch import Tensor

from gpuscale import formulas
from gpuscale.backends.torch.bridge import FLOATS, NUMPY_DTYPES
from gpuscale.backends.torch.ops import OPS, exactly
from gpuscale.maps import NORMAL_LIMIT, NORMAL_TAIL

_STORED_LIMITS = {dtype: float(NUMPY_DTYPES[dtype].type(NORMAL_LIMIT)) for dtype in FLOATS}
"""The score of a column's maximum, as each dtype rounds it."""


def rank(x: Tensor, quantiles: Tensor, normal: bool) -> Tensor:
    x = x.to(quantiles.dtype)
    last = int(quantiles.shape[0]) - 1
    start = OPS.count_below(quantiles, x.detach(), or_equal=False)
    stop = OPS.count_below(quantiles, x.detach(), or_equal=True)
    level = (stop - 1).clip(0, last - 1)
    at_bottom, at_top = x <= quantiles[0], x >= quantiles[-1]
    # Where the rank is flat, harmless values stand in, so that no slope divides by zero.
    sloped = (x > quantiles[0]) & (x < quantiles[-1]) & (stop - start < 2)
    below, above = formulas.rank_between(
        OPS,
        torch.where(sloped, x, 0.0),
        torch.where(sloped, OPS.take(quantiles, level), 0.0),
        torch.where(sloped, OPS.take(quantiles, level + 1), 1.0),
        level.to(x.dtype),
        last,
    )
    middle = (start + stop - 1).to(x.dtype) * 0.5
    flat = torch.where(at_bottom, 0.0, torch.where(at_top, float(last), middle))
    below, above = torch.where(sloped, below, flat), torch.where(sloped, above, last - flat)
    z = _normal_score(below, above, last) if normal else below / last
    return torch.where(x.isnan() | quantiles[0].isnan(), math.nan, z)


def _normal_score(below: Tensor, above: Tensor, last: int) -> Tensor:
    z = formulas.normal_score(OPS, below, above, last)
    if z.dtype != torch.float64:
        return z
    # One step of Halley's method takes float32's accuracy to float64's.
    low = below < above
    a = torch.where(low, -z, z)
    tail = (torch.where(low, below, above) / last).clip(min=NORMAL_TAIL / 2)
    step = (OPS.normal_tail(a) - tail) * torch.exp(a * a * 0.5) * math.sqrt(2 * math.pi)
    a = (a + step / (1 - a * step * 0.5)).clip(max=exactly([NORMAL_LIMIT], a)[0])
    return torch.where(low, -a, a)


def value_at(z: Tensor, quantiles: Tensor, normal: bool) -> Tensor:
    """The inverse, from z as it was given. A float32 rank would be too coarse beside a wide gap."""
    last = int(quantiles.shape[0]) - 1
    limit, z = _STORED_LIMITS.get(z.dtype, NORMAL_LIMIT), z.double()
    missing = z.isnan()
    z = torch.where(missing, 0.0, z)
    position = (_normal_share(z, limit) if normal else z.clip(0, 1)) * last
    level = position.detach().to(torch.int64)
    lower, upper = OPS.take(quantiles, level), OPS.take(quantiles, (level + 1).clip(max=last))
    x = formulas.blend(OPS, lower.double(), upper.double(), position - level.double())
    return torch.where(missing, math.nan, x)


def _normal_share(z: Tensor, limit: float) -> Tensor:
    low = z < 0
    a = torch.where(low, -z, z)
    inside = a < exactly([limit], a)[0]
    tail = torch.where(inside, OPS.normal_tail(torch.where(inside, a, 0.0)), 0.0)
    return torch.where(low, tail, 1 - tail)
