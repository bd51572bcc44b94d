"""Launches the kernels that only read a block, and brings their results to the host."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.kernels import Kernel, kernel
from gpuscale.backends.cuda.layout import (
    WARP,
    Geometry,
    Triple,
    ceil_div,
    element_strides,
    grid_layout,
    power_of_two,
)
from gpuscale.floats import FLOAT64, float_for
from gpuscale.typing import Array, Floats

_FOLD_THREADS = 128
"""The launch bound of `fold`."""
_WEIGHTED_BATCH = 4
"""The fewest values that are worth a thread of the weighted kernel."""


class Statistic(NamedTuple):
    file: str
    partial: str
    doubles: int
    """The size of a partial result."""
    lanes: int
    """How many accumulators a thread has registers for."""
    values: int = 32
    """The most values in a batch, each of which is a copy of the accumulator's code."""
    lane_bytes: int | None = None
    """The most bytes of X that one accumulator should take, if its error grows with them."""


class Fold(NamedTuple):
    """One launch that merges each column's partial results into `shares`."""

    partials: int
    inner: int
    shares: int
    team: int


class ReductionPlan(NamedTuple):
    summarise: Kernel
    layout: np.void
    threads: int
    fold: Kernel
    folds: list[Fold]
    partial_bytes: int
    """Of one partial result for every column."""


def reduce_columns(
    statistic: Statistic, accumulator: str, block: Array, table: np.ndarray | None = None
) -> Floats:
    """One read of the block. Returns what the statistic publishes, as (doubles, features)."""
    return _run(statistic, _plan_for(statistic, accumulator, block), block, table)


def reduce_weighted(
    statistic: Statistic, block: Array, weights: Array, table: np.ndarray | None
) -> Floats:
    outer, _, inner = element_strides(weights)
    strides = (inner, outer) if Geometry.of_block(block).swapped else (outer, inner)
    return _run(statistic, _plan_for(statistic, None, block), block, table, weights, *strides)


def batch_shape(block: Array, lanes: int, values: int) -> tuple[int, int]:
    """The values in a pack, and the packs in a batch."""
    return _batch_shape(Geometry.of_block(block), block.dtype, block.data.ptr, lanes, values)


def _batch_shape(
    geometry: Geometry, dtype: np.dtype[Any], address: int, lanes: int, values: int
) -> tuple[int, int]:
    pack = min(tuning.PACK_BYTES // dtype.itemsize, lanes)
    if not geometry.takes_packs or address % (pack * dtype.itemsize):
        pack = 1
    # Values take their registers once converted, so narrow ones must not come in greater numbers.
    batch = min(tuning.REDUCE_BYTES // float_for(dtype).itemsize, values)
    return pack, max(batch // pack, 1)


def _plan_for(statistic: Statistic, accumulator: str | None, block: Array) -> ReductionPlan:
    memory = block.data
    misalignment = memory.ptr % tuning.PACK_BYTES
    form = block.dtype, block.shape, element_strides(block), misalignment
    return plan_reduction(statistic, accumulator, memory.device_id, *form)


@lru_cache(maxsize=256)
def plan_reduction(
    statistic: Statistic,
    accumulator: str | None,
    device: int,
    dtype: np.dtype[Any],
    shape: Triple,
    strides: Triple,
    misalignment: int,
) -> ReductionPlan:
    """Without an accumulator, the plan is for the weighted moments.

    Whoever changes a constant in `tuning` at run time must clear this cache.
    """
    geometry = Geometry.of(shape, strides)
    if accumulator is None:
        pack, batch = 1, _WEIGHTED_BATCH
        summarise = kernel(device, statistic.file, "weighted_moments", dtype)
    else:
        limits = statistic.lanes, statistic.values
        pack, batch = _batch_shape(geometry, dtype, misalignment, *limits)
        summarise = kernel(device, statistic.file, "summarise", accumulator, dtype, pack, batch)

    affordable = tuning.PARTIAL_BYTES // (8 * statistic.doubles)
    threads = min(
        summarise.resident_blocks(tuning.THREADS) * tuning.THREADS,
        affordable // (pack if geometry.interleaved else 1),
    )
    if statistic.lane_bytes:
        wave_bytes = max(threads, 1) * pack * statistic.lane_bytes
        threads = max(threads, 1) * ceil_div(math.prod(shape) * dtype.itemsize, wave_bytes)
    team = min(max(affordable // geometry.features, 1), WARP)
    layout = grid_layout(geometry, pack, batch, threads, team)
    folds = [_fold_of(layout.across * layout.along, layout.column_divisor)]
    while folds[-1].shares > 1:
        folds.append(_fold_of(folds[-1].shares, 1))
    fold = kernel(device, statistic.file, "fold", statistic.partial)
    partial_bytes = 8 * statistic.doubles * geometry.features
    return ReductionPlan(summarise, layout.packed(), layout.threads, fold, folds, partial_bytes)


def _fold_of(count: int, inner: int) -> Fold:
    team = min(power_of_two(count / tuning.FOLD_WIDTH), WARP)
    return Fold(count, inner, ceil_div(count, team * tuning.FOLD_WIDTH), team)


def _run(
    statistic: Statistic, plan: ReductionPlan, block: Array, table: np.ndarray | None, *more: Any
) -> Floats:
    features = block.shape[1]
    # Bare memory, which CuPy makes sooner than an array.
    partials = cupy.cuda.alloc(plan.folds[0].partials * plan.partial_bytes)
    parameters = None if table is None else cupy.asarray(table)
    plan.summarise.spread(
        plan.threads, tuning.THREADS, block, plan.layout, parameters, partials, *more
    )
    for count, inner, shares, team in plan.folds:
        merged = cupy.cuda.alloc(shares * plan.partial_bytes)
        threads = shares * features * team
        plan.fold.spread(
            threads, _FOLD_THREADS, partials, count, features, inner, shares, team, merged
        )
        partials = merged
    published: Floats = cupy.ndarray((statistic.doubles, features), FLOAT64, partials).get()
    return published
