"""Few-pass forms of the formulas, for CPU tensors of ordinary values that need no gradient.

Eager torch pays a pass for each operator, and several for each comparison or `where`. These forms
have no branches: each checks one range instead, and returns None for a batch that needs the care
of the full formula (NaN, the edge of a domain, overflow).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.special import exprel
from torch import Tensor

from gpuscale import formulas
from gpuscale.backends.torch.ops import OPS
from gpuscale.maps import Affine, Log, Map, Power, UnitNorm

Direct: TypeAlias = Callable[[Tensor], Tensor | None]
Row: TypeAlias = Callable[[np.ndarray], Tensor]

LARGEST_EXPONENT = 22.0
"""exp magnifies the rounding of its argument, beyond float32's tolerance from here on."""
FLATTEST = -4.5
"""Below this rate * u, a power's inverse magnifies roundings beyond float32's tolerance."""
FLAT_RATE = 1e-18
"""Stands in for a rate of zero, whose curve it matches to float64's last bit."""
SHORT_ROW = 256
"""Up to here the running sum in `vector_norm` is accurate enough."""


def direct_form(map: Map, precision: np.dtype[Any], axis: int, ndim: int) -> Direct | None:
    """A function of a tensor in that precision, with its features along `axis`."""

    def row(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(precision).reshape(-1, *[1] * (ndim - 1 - axis)))

    if isinstance(map, Affine):
        return _affine(map, precision, row)
    if isinstance(map, UnitNorm):
        return partial(_unit_norm, map.norm, axis)
    if isinstance(map, Log):
        return _log(map, precision, row)
    if isinstance(map, Power) and map.suits_float32 and not np.any(np.abs(map.gain) > 1e12):
        return _power(map if map.inverse else _without_anchor(map), precision, row)
    return None


def _within(values: Tensor, lowest: float, highest: float) -> bool:
    least, most = torch.aminmax(values)
    return lowest <= least.item() and most.item() <= highest


def _nonzero_rows(row: Row, *rows: np.ndarray) -> list[Tensor]:
    return [row(values) for values in rows if values.any()]


def _affine(map: Affine, precision: np.dtype[Any], row: Row) -> Direct:
    shrink, center, low, scale = map.table(precision)
    shows = np.abs(low * np.float64(map.span)) > 2 * np.finfo(precision).eps * np.abs(scale)
    table: list[Any] = [
        row(values) if needed.any() else None
        for values, needed in ((shrink, shrink != 1), (center, center), (low, shows))
    ]
    table.append(row(scale))
    span, bias = map.output_range(precision).tolist()[:2]
    formula: Any = formulas.affine_inverse if map.inverse else formulas.affine
    options = (span, bias) if map.inverse else (span, bias, map.clip)
    shrink, center, low, scale = table
    if options == (1, 0, None) and shrink is None and low is None:
        # The usual case. On a small batch, the general form's own steps would add a fifth.
        return lambda x: x.div(scale) if center is None else x.sub(center).div_(scale)
    return lambda x: formula(OPS, x, table, *options, torch.empty_like(x))


def _unit_norm(norm: str, axis: int, x: Tensor) -> Tensor | None:
    if norm != "l2":
        size = (torch.sum if norm == "l1" else torch.amax)(x.abs(), axis, keepdim=True)
    elif x.shape[axis] <= SHORT_ROW and x.stride(axis) == 1:
        size = torch.linalg.vector_norm(x, 2, axis, True)
    else:
        size = (x * x).sum(axis, True).sqrt_()
    return x / size if _within(size, 1e-15, 1e18) else None


def _log(map: Log, precision: np.dtype[Any], row: Row) -> Direct | None:
    """log(x + offset) or log1p(x - anchor): whichever shift is the smaller cancels less."""
    offset, offset_low, anchor, anchor_low, _ = map.table(precision)
    nearer = np.abs(anchor) <= np.abs(offset)
    from_anchor, gain = nearer.all(), map.gain
    if nearer.any() != from_anchor:
        return None
    log, exp = (torch.log1p, torch.expm1) if from_anchor else (torch.log, torch.exp)
    shifts = _nonzero_rows(row, *((-anchor, -anchor_low) if from_anchor else (offset, offset_low)))
    # Towards the edge of the domain, log1p magnifies the rounding of a shift.
    lowest = (-0.85 if shifts else -1) if from_anchor else 0

    def forward(x: Tensor) -> Tensor | None:
        for shift in shifts:
            x = x + shift
        if not x.min().item() > lowest:
            return None
        z = log(x, out=x) if shifts else log(x)
        return z if gain == 1 else z.mul_(gain)

    def inverse(z: Tensor) -> Tensor | None:
        if gain != 1 and not _within(z := z / gain, -torch.inf, LARGEST_EXPONENT):
            return None
        x = exp(z)
        for shift in reversed(shifts):
            x -= shift
        return x

    return inverse if map.inverse else forward


def _without_anchor(map: Power) -> Power:
    """The same curve with a base of 1, as in the textbook, unless that would cancel too much."""
    if map.sides == 1 and (map.offset.any() or np.any(map.offset_low)):
        return map
    log_base = (np.log if map.sides == 1 else np.log1p)(map.anchor)
    log_base += map.anchor_low / (map.anchor + map.offset)
    exponent = map.rate * log_base
    with np.errstate(over="ignore", invalid="ignore"):
        bias = map.bias - map.gain * log_base * exprel(-exponent)
        magnification = (1 + np.abs(bias)) * (2 + exponent.clip(min=0))
    if not np.all(magnification <= LARGEST_EXPONENT):
        return map
    anchor, gain = np.broadcast_to(1 - map.offset, bias.shape), map.gain * np.exp(-exponent)
    return replace(map, anchor=anchor, anchor_low=0.0, gain=gain, bias=bias)


def _power(map: Power, precision: np.dtype[Any], row: Row) -> Direct:
    table = map.table(precision)
    shifts, at_zero, zero = _nonzero_rows(row, *table[:2]), row(table[2]), row(np.zeros(1))
    anchor, low, base, rate, gain, bias = table[3:].reshape(map.sides, 6, -1).swapaxes(0, 1)
    rate = np.where(np.abs(rate) < FLAT_RATE, FLAT_RATE, rate)
    sides = [
        [row(side) for side in (values[:1] if np.all(values == values[0]) else values)]
        for values in (anchor, low, base, rate, gain / rate, bias)
    ]
    only_side = [side[0] for side in sides] if map.sides == 1 else None
    from_anchor = bool(np.any(np.abs(table[0]) >= np.abs(anchor)))
    is_textbook = not (np.any(anchor != 1 - table[0]) or low.any() or (only_side and shifts))

    def pick(beyond_zero: Tensor) -> list[Tensor]:
        """Each value's side. lerp is exact at 0 and 1, and far faster than `where`."""
        negative = torch.lt(beyond_zero, zero, out=torch.empty_like(beyond_zero))
        return [torch.lerp(both[0], both[1], negative) if both[1:] else both[0] for both in sides]

    def log_ratio(value: Tensor, anchor: Tensor, low: Tensor, base: Tensor) -> Tensor:
        if is_textbook:
            return value.log() if only_side else value.log1p_()
        gap = (value - anchor).sub_(low)
        for shift in shifts:
            value = value + shift
        # As log1p of a positive number, which is accurate at any ratio.
        size = value.clamp(zero, base)
        return torch.div(gap, size, out=size).abs_().log1p_().copysign_(gap)

    def forward(x: Tensor) -> Tensor | None:
        anchor, low, base, rate, gain, bias = only_side or pick(x)
        t = log_ratio(x if only_side else x.abs(), anchor, low, base).mul_(rate)
        if not _within(t, -LARGEST_EXPONENT, LARGEST_EXPONENT):
            return None
        return torch.addcmul(bias, t.expm1_(), gain, out=t)

    def inverse(z: Tensor) -> Tensor | None:
        beyond_zero = z if only_side else z - at_zero
        anchor, low, base, rate, gain, bias = only_side or pick(beyond_zero)
        t = (z - bias).div_(gain).log1p_()
        if not t.min().item() > FLATTEST:
            return None
        if not _within(u := t.div_(rate), -LARGEST_EXPONENT, LARGEST_EXPONENT):
            return None
        if from_anchor:
            a = u.expm1_().mul_(base).add_(low).add_(anchor)
        else:
            a = u.exp_().mul_(base)
            for shift in reversed(shifts):
                a -= shift
        return a if only_side else a.copysign_(beyond_zero)

    return inverse if map.inverse else forward
