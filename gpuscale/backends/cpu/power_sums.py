"""`PowerSums` in float64, from dot products of a few powers.

Tiles give the sums of u**k * v**j for k < POWER_TERMS and j < 3, and the Taylor coefficients are
worked out from a strip's totals. Where |rate * u| stays small over a tile, g is a short series
in u, so v = u**POWER_TERMS gives the moments that it needs. Elsewhere v = expm1(rate * u), and
the sums are divided by the rate as series.
"""

from functools import partial, reduce
from math import factorial

import numpy as np

from gpuscale.backends.cpu.ops import NumpyOps, keep_where
from gpuscale.backends.cpu.tiles import MEDIUM_TILE, Cut, Strip, arrange, summarise
from gpuscale.formulas import Picker, log_ratio
from gpuscale.summaries import POWER_TERMS, PowerProbe, PowerSums
from gpuscale.typing import Floats

_GENTLE = 0.25
"""Up to this |rate * u| the moments are enough; above it, division by the rate loses little."""
_NARROW = 16.0
"""From this stretch, the rounding of a ratio near 1 would show in its logarithm."""
_FEW_FEATURES = 32
"""In a tile, where there are rows enough to fill it: the dot products are then long."""
_DOT_LENGTH = 512
"""Pieces this short stay in cache, and are so many that NumPy releases the GIL for them.

BLAS would also split a long one among threads, and the sum would depend on their number.
"""


def power_sums(block: np.ndarray, probe: PowerProbe) -> PowerSums:
    (block,) = arrange(block)
    cut = Cut(MEDIUM_TILE, max(_FEW_FEATURES, MEDIUM_TILE * block.shape[1] // block.size))
    sums = summarise(partial(_strip_series, block, probe), block, cut=cut)
    return PowerSums(sums[0], sums[1], sums[2 : 2 + POWER_TERMS], sums[2 + POWER_TERMS :])


def _strip_series(block: np.ndarray, probe: PowerProbe, strip: Strip) -> Floats:
    """The fields of `PowerSums`, stacked."""
    rate = probe.rate[:, strip.features]
    gentle, steep = reduce(
        np.add, (_tile_sums(tile, probe, strip.features) for tile in strip.tiles(block))
    )
    moments = gentle.reshape(-1, *rate.shape)[1:]
    values, squares = _from_moments(moments, rate) + _from_growth(steep, rate)
    return np.concatenate([gentle[0, :2] + steep[0, :2], values, squares])


def _tile_sums(tile: np.ndarray, probe: PowerProbe, columns: slice) -> Floats:
    """(gentle or steep, j, k, sides, features)"""
    rate = probe.rate[:, columns]
    x = np.moveaxis(tile, 2, 0).astype(np.float64, order="C").reshape(rate.shape[1], -1)
    members = [x >= 0, x < 0] if len(rate) == 2 else [x == x]
    pick = NumpyOps().picker(members[1]) if len(rate) == 2 else lambda _, only: only
    powers = np.empty((POWER_TERMS - 1, *x.shape))
    u = _logs(x, members, pick, probe, columns, out=powers[0])
    for k in range(1, len(powers)):
        np.multiply(powers[k - 1], u, out=powers[k])

    gentle = abs(rate) * np.sqrt(powers[1].max(axis=1)) <= _GENTLE
    if not gentle.all():
        np.multiply(u, pick(rate[-1, :, None], rate[0, :, None]), out=x)
        np.exp(x, out=x)
        x -= 1
    sums = np.empty((2, 3, POWER_TERMS, *rate.shape))
    factors = np.empty((3, *x.shape))
    weight, once, twice = factors
    for side, member in enumerate(members):
        mild = gentle[side]
        v = np.multiply(powers[-1], u, out=once) if mild.any() else x
        if mild.any() and not mild.all():
            np.copyto(v, x, where=~mild[:, None])
        weight[...] = member
        np.square(np.multiply(weight, v, out=once), out=twice)
        found = _products(powers, factors)
        sums[:, :, :, side] = np.where(np.array([mild, ~mild])[:, None, None], found, 0.0)
    return sums


def _logs(
    x: Floats,
    members: list[np.ndarray],
    pick: Picker,
    probe: PowerProbe,
    columns: slice,
    out: Floats,
) -> Floats:
    """u, at the cost of x. It is zero, and so adds to no sum, where x is NaN."""
    offset, low = probe.offset[columns, None], probe.offset_low[columns, None]
    anchors, stretches = probe.anchor[:, columns, None], probe.stretch[:, columns, None]
    bases = (anchors + offset) + low
    if len(members) == 2:
        np.abs(x, out=x)
    gap = x - pick(anchors[-1], anchors[0]) if stretches.max() > _NARROW else None
    for part in (offset, low):
        if part.any():
            x += part
    if gap is not None:
        x = log_ratio(NumpyOps(), x, gap, pick(bases[-1], bases[0]))
    else:
        if (bases != 1).any():
            x /= pick(bases[-1], bases[0])
        np.log(x, out=x)
    np.multiply(x, pick(stretches[-1], stretches[0]), out=out)
    if sum(map(np.count_nonzero, members)) < x.size:
        keep_where(members[0] | members[-1], out)
    return out


def _products(powers: Floats, factors: Floats) -> Floats:
    """(j, k, features): the sums of factor j times u**k."""
    whole = powers.shape[-1] - powers.shape[-1] % _DOT_LENGTH
    dots = _dots(powers[..., None, whole:], factors[..., None, whole:])
    if whole:
        shape = powers.shape[1], -1, _DOT_LENGTH
        dots += _dots(*(each[..., :whole].reshape(len(each), *shape) for each in (powers, factors)))
    # Pairwise, because the variance may cancel these sums' leading digits.
    return np.concatenate([factors.sum(axis=-1)[:, None], dots], axis=1)


def _dots(powers: Floats, factors: Floats) -> Floats:
    """Both are (rows, features, pieces, length). All dots of one piece are taken together."""
    a, b = powers.transpose(1, 2, 0, 3), factors.transpose(1, 2, 0, 3)
    dots: Floats = np.vecdot(a[:, :, None], b[:, :, :, None], order="C")
    return dots.sum(axis=1).transpose(1, 2, 0)


def _from_moments(moments: Floats, rate: Floats) -> Floats:
    """With r = rate + d: g = sum(r**j u**(j+1) / (j+1)!), and g**2 is a like sum."""
    total = np.zeros((2, POWER_TERMS, *rate.shape))
    for j in reversed(range(len(moments) - 1)):
        # Horner's rule, on series in d.
        lower = total[:, :-1].copy()
        total *= rate
        total[:, 1:] += lower
        total[0, 0] += moments[j] / factorial(j + 1)
        total[1, 0] += moments[j + 1] * ((2 ** (j + 2) - 2) / factorial(j + 2))
    return total


def _from_growth(sums: Floats, rate: Floats) -> Floats:
    """With r = rate + d: r g = w exp(d u) + expm1(d u)."""
    k = np.arange(POWER_TERMS)[:, None, None]
    plain, once, twice = sums[0] * (k > 0), sums[1], sums[2]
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
