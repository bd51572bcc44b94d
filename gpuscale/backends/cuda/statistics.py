"""Extrema, moments, power sums and chosen rows of a block on the current device."""

import cupy
import numpy as np

from gpuscale.backends.arrays import upload
from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.code import template
from gpuscale.backends.cuda.kernels import kernel
from gpuscale.backends.cuda.layout import element_strides
from gpuscale.backends.cuda.reduction import Statistic, reduce_columns, reduce_weighted
from gpuscale.floats import FLOAT32, FLOAT64, float_for, near_inverse, split
from gpuscale.summaries import POWER_TERMS, Extrema, Moments, PowerProbe, PowerSums
from gpuscale.typing import Array, Counts, Floats

EXTREMA = Statistic("extrema.cu", "ExtremaPartial", doubles=3, lanes=4)
MOMENTS = Statistic("moments.cu", "MomentsPartial", doubles=4, lanes=4, values=16)
FLOAT32_MOMENTS = MOMENTS._replace(lane_bytes=3 << 10)
"""A float32 accumulator takes at most 768 values. That keeps the deviation within 1e-12, while
the partial results to merge are still only 1% of the size of X."""

_LARGEST_FLOAT32_BASE = 1e30
"""The hardware's float32 reciprocal is zero from 2^126 on."""


def extrema(block: Array) -> Extrema:
    found = reduce_columns(EXTREMA, template("Extrema", float_for(block.dtype)), block)
    rows = block.size // block.shape[1]
    return Extrema(rows, found[0] < rows, found[1], found[2]).require_finite()


def moments(block: Array, weights: Array | None = None) -> Moments:
    found = _moments(block, weights, None)
    if not np.count_nonzero(found[3] < 0):
        return Moments(found[0], found[1], found[2], found[3])

    # Infinity, which `extrema` refuses, or squares out of range: bring everything near 1.
    bounds = extrema(block)
    if weights is not None:
        bounds = extrema(cupy.where(weights > 0, block, np.nan))
        weights = weights * float(near_inverse(float(weights.max())))
    prescale = near_inverse(np.fmax(np.fmax(-bounds.minimum, bounds.maximum), 0))
    mean, mean_low, std = _moments(block, weights, prescale)[1:] / prescale
    return Moments(found[0], mean, mean_low, np.abs(std))


def _moments(block: Array, weights: Array | None, prescale: Floats | None) -> Floats:
    """The rows that `MomentsPartial::publish` writes, in kernels/moments.cu."""
    if weights is not None:
        return reduce_weighted(MOMENTS, block, weights, prescale)
    real = float_for(block.dtype) if prescale is None else FLOAT64
    statistic = FLOAT32_MOMENTS if real == FLOAT32 else MOMENTS
    return reduce_columns(statistic, template("Moments", real), block, prescale)


def power_sums(block: Array, probe: PowerProbe) -> PowerSums:
    sides, features = probe.rate.shape
    base = probe.base
    is_wide = probe.precise or base.max() > _LARGEST_FLOAT32_BASE
    real = FLOAT64 if is_wide else float_for(block.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = np.stack([*split(probe.anchor, 0.0, real), base, probe.stretch, probe.rate], axis=1)
        offset = split(probe.offset, probe.offset_low, real)
        table = np.array([*offset, *rows.reshape(-1, features)], real)

    per_side = 2 + 2 * POWER_TERMS
    partial = template("PowerPartial", sides)
    values = 8 if real == FLOAT32 else 2
    statistic = Statistic("power_sums.cu", partial, sides * per_side, lanes=1, values=values)
    sums = reduce_columns(statistic, template("PowerSums", real, sides), block, table)
    sums = sums.reshape(per_side, sides, features)
    return PowerSums(sums[0], sums[1], sums[2 : 2 + POWER_TERMS], sums[2 + POWER_TERMS :])


def take_rows(block: Array, rows: Counts) -> Array:
    _, features, inner = block.shape
    chosen = upload(np.asarray(rows, np.int64))
    out = cupy.empty((len(rows), features, 1), block.dtype)
    take = kernel(block.device.id, "take_rows.cu", "take_rows", np.dtype(f"u{block.itemsize}"))
    strides = element_strides(block)
    take.spread(out.size, tuning.THREADS, block, features, inner, *strides, chosen, len(rows), out)
    return out
