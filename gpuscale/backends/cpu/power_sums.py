"""`PowerSums` in float64, from dot products of a few powers.

Tiles give plain sums, and the Taylor coefficients are worked out once, from the totals. Where
|rate * u| stays small over a tile, g is a short series in u, so moments of u are enough.
Elsewhere the sums hold w = expm1(rate * u), and are divided by the rate as series.
"""

from collections.abc import Iterator
from functools import partial
from math import factorial

import numpy as np

from gpuscale.backends.cpu.ops import NumpyOps, keep_where
from gpuscale.backends.cpu.tiles import TILE, Cut, Strip, arrange, summarise
from gpuscale.formulas import log_ratio
from gpuscale.maps import FLOAT32, FLOAT64, fits_float32
from gpuscale.summaries import POWER_TERMS, PowerProbe, PowerSums
from gpuscale.typing import Floats

_GENTLE = 0.25
"""Up to this |rate * u|, the series converges in `_MOMENTS`; above it, division loses little."""
_MOMENTS = 14
_FEW_FEATURES = 32
"""In a tile, where there are rows enough to fill it: the dot products are then long."""
_NARROW = 16.0
"""From this stretch, the rounding of a ratio near 1 would show in its logarithm."""

# Rows of the plain sums: the count, moments of u over gentle tiles, then three sets of
# POWER_TERMS over steep ones: u**k, u**k * w and u**k * w**2.
_STEEP = 1 + _MOMENTS
_ROWS = _STEEP + 3 * POWER_TERMS

_dot = partial(np.einsum, "ij,ij->i")


def power_sums(block: np.ndarray, probe: PowerProbe) -> PowerSums:
    (block,) = arrange(block)
    cut = Cut(features=max(_FEW_FEATURES, TILE * block.shape[1] // block.size))
    sums = summarise(partial(_strip_sums, block, probe), block, cut=cut)
    count, moments = sums[0], sums[1:_STEEP]
    steep = sums[_STEEP:].reshape(3, POWER_TERMS, *count.shape)
    with np.errstate(all="ignore"):
        values, squares = _from_moments(moments, probe.rate) + _from_growth(steep, probe.rate)
    return PowerSums(count, moments[0] + steep[0, 1], values, squares)


def _strip_sums(block: np.ndarray, probe: PowerProbe, strip: Strip) -> Floats:
    sides, columns = len(probe.rate), strip.features
    sums = np.zeros((_ROWS, sides, columns.stop - columns.start))
    holder = FLOAT32 if fits_float32(block.dtype) else FLOAT64
    for tile in strip.tiles(block):
        x = np.array(np.moveaxis(tile, 2, 0), holder, order="C").reshape(sums.shape[2], -1)
        for side, (a, present) in enumerate(_split(x, sides)):
            if not a.size:
                continue
            u = _logs(a, present, probe, side, columns)
            sums[0, side] += a.shape[1] if present is None else present.sum(1, dtype=np.int32)
            rate = probe.rate[side, columns]
            gentle = abs(rate) * np.maximum(u.max(axis=1), -u.min(axis=1)) <= _GENTLE
            if gentle.any():
                sums[1:_STEEP, side, gentle] += _moments(u if gentle.all() else u[gentle])
            if not gentle.all():
                steep = ~gentle
                sums[_STEEP:, side, steep] += _growth(u[steep] if gentle.any() else u, rate[steep])
    return sums


def _split(x: np.ndarray, sides: int) -> Iterator[tuple[Floats, np.ndarray | None]]:
    """Each side's a, and which of its entries belong to the side, if not all."""
    parts = [x]
    if sides == 2:
        negatives = (x < 0).sum(axis=1, dtype=np.int32)
        # Sorting is much cheaper than a second logarithm of every value.
        if negatives.max() - negatives.min() < x.shape[1] // 2:
            x.sort(axis=1)
            parts = [x[:, negatives.min() :], -x[:, : negatives.max()]]
        else:
            parts = [x, -x]
    for side, a in enumerate(parts):
        present = a > 0 if side else a >= (0 if sides == 2 else -np.inf)
        yield a.astype(np.float64), None if present.all() else present


def _logs(
    a: Floats, present: np.ndarray | None, probe: PowerProbe, side: int, columns: slice
) -> Floats:
    """u, at the cost of a. It is zero, and so adds to no sum, where a value is not present."""
    offset, low = probe.offset[columns, None], probe.offset_low[columns, None]
    anchor, stretch = probe.anchor[side, columns, None], probe.stretch[side, columns, None]
    base = (anchor + offset) + low
    gap = a - anchor if stretch.max() > _NARROW else None
    value = np.add(a, offset, out=a) if offset.any() else a
    if low.any():
        value += low
    if present is not None:
        # The logarithm is slow outside its domain.
        keep_where(present, value)
        value += ~present
    if gap is None:
        value /= base
        u = np.log(value, out=value)
    else:
        u = log_ratio(NumpyOps(), value, gap, base)
    u *= stretch
    if present is not None:
        keep_where(present, u)
    return np.asarray(u)


def _moments(u: Floats) -> list[Floats]:
    sums, power = [u.sum(axis=1), _dot(u, u)], u
    while len(sums) < _MOMENTS:
        lower, power = power, power * u
        sums += [_dot(lower, power), _dot(power, power)]
    return sums


def _growth(u: Floats, rate: Floats) -> list[Floats]:
    w = u * rate[:, None]
    np.exp(w, out=w)
    w -= 1
    u2 = u * u
    # Summed pairwise, because the variance may cancel its leading digits.
    squares = np.square(w).sum(axis=1)
    uw = u * w
    u2w = u2 * w
    return [
        *(np.zeros_like(rate), u.sum(axis=1), _dot(u, u), _dot(u, u2), _dot(u2, u2)),
        *(w.sum(axis=1), _dot(u, w), _dot(u, uw), _dot(u, u2w), _dot(u2, u2w)),
        *(squares, _dot(w, uw), _dot(uw, uw), _dot(uw, u2w), _dot(u2w, u2w)),
    ]


def _from_moments(moments: Floats, rate: Floats) -> Floats:
    """With r = rate + d: g = sum(r**j u**(j+1) / (j+1)!), and g**2 is a like sum."""
    total = np.zeros((2, POWER_TERMS, *rate.shape))
    for j in reversed(range(_MOMENTS - 1)):
        # Horner's rule, on series in d.
        lower = total[:, :-1].copy()
        total *= rate
        total[:, 1:] += lower
        total[0, 0] += moments[j] / factorial(j + 1)
        total[1, 0] += moments[j + 1] * ((2 ** (j + 2) - 2) / factorial(j + 2))
    return total


def _from_growth(sums: Floats, rate: Floats) -> Floats:
    """With r = rate + d: r g = w exp(d u) + expm1(d u)."""
    plain, once, twice = sums
    k = np.arange(POWER_TERMS)[:, None, None]
    weight = 1 / np.maximum(k, 1).cumprod(axis=0)
    values = weight * (once + plain)
    squares = weight * (2**k * twice + (2 ** (k + 1) - 2) * once + (2**k - 2) * plain)
    # A rate of zero is gentle everywhere, so these sums are zero.
    rate = np.where(rate == 0, 1.0, rate)
    for series in (values, squares, squares):
        series[0] /= rate
        for term in range(1, POWER_TERMS):
            series[term] = (series[term] - series[term - 1]) / rate
    return np.array([values, squares])
