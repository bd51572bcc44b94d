"""Launches the kernels that only read a block, and brings their results to the host."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuscale.backends.cuda import tables, tuning
from gpuscale.backends.cuda.kernels import Kernel, kernel
from gpuscale.backends.cuda.layout import Geometry, Layout, ceil_div, element_strides, grid_layout
from gpuscale.floats import FLOAT64
from gpuscale.maps import Map, UnitNorm
from gpuscale.typing import Array, Floats


class Statistic(NamedTuple):
    file: str
    partial: str
    doubles: int
    """The size of a partial result."""
    lanes: int
    """How many accumulators a thread has registers for."""
    values: int = 32
    """The most values in a batch, each of which is a copy of the accumulator's code."""


def reduce_columns(
    statistic: Statistic, accumulator: str, block: Array, table: np.ndarray | None = None
) -> Floats:
    """One read of the block. Returns the merged partials as (doubles, features)."""
    pack, batch = batch_shape(block, statistic.lanes, statistic.values)
    summarise = kernel(
        block.device.id, statistic.file, "summarise", accumulator, block.dtype, pack, batch
    )
    return _run(statistic, summarise, block, pack, batch, table)


def batch_shape(block: Array, lanes: int, values: int) -> tuple[int, int]:
    """The values in a pack, and the packs in a batch."""
    pack = min(tuning.PACK_BYTES // block.itemsize, lanes)
    if not Geometry.of_block(block).takes_packs or block.data.ptr % (pack * block.itemsize):
        pack = 1
    return pack, min(tuning.REDUCE_BYTES // block.itemsize, values) // pack


def screen(map: Map, block: Array, report: int) -> None:
    """One read that raises BAD_INPUT if the map would refuse any value."""
    device = block.device.id
    offsets = None
    if map.needs_positive:
        offsets, _ = tables.on_device(map, FLOAT64, FLOAT64, device)
    pack, batch = batch_shape(block, lanes=4, values=16)
    read = kernel(device, "screen.cu", "screen", block.dtype, pack, batch)
    threads = read.resident_blocks(tuning.THREADS) * tuning.THREADS
    layout = grid_layout(Geometry.of_block(block), pack, batch, threads)
    refuses_nan = int(isinstance(map, UnitNorm))
    read.spread(
        layout.threads, tuning.THREADS, block, layout.packed(), offsets, refuses_nan, report
    )


def reduce_weighted(
    statistic: Statistic, block: Array, weights: Array, table: np.ndarray | None
) -> Floats:
    outer, _, inner = element_strides(weights)
    strides = (inner, outer) if Geometry.of_block(block).swapped else (outer, inner)
    summarise = kernel(block.device.id, statistic.file, "weighted_moments", block.dtype)
    return _run(statistic, summarise, block, 1, 4, table, weights, *strides)


def _run(
    statistic: Statistic,
    summarise: Kernel,
    block: Array,
    pack: int,
    batch: int,
    table: np.ndarray | None,
    *more: Any,
) -> Floats:
    geometry = Geometry.of_block(block)
    affordable = tuning.PARTIAL_BYTES // (8 * statistic.doubles)
    threads = min(
        summarise.resident_blocks(tuning.THREADS) * tuning.THREADS,
        affordable // (pack if geometry.interleaved else 1),
    )
    team = min(max(affordable // geometry.features, 1), 32)
    layout = grid_layout(geometry, pack, batch, threads, team)
    partials = cupy.empty((layout.across * layout.along, geometry.features, statistic.doubles))
    parameters = None if table is None else cupy.asarray(table)
    summarise.spread(
        layout.threads, tuning.THREADS, block, layout.packed(), parameters, partials, *more
    )
    return np.ascontiguousarray(_fold(statistic, partials, layout).get()[0].T)


def _fold(statistic: Statistic, partials: Array, layout: Layout) -> Array:
    fold = kernel(partials.device.id, statistic.file, "fold", statistic.partial)
    features, inner = layout.geometry.features, layout.column_divisor
    while len(partials) > 1:
        shares = ceil_div(len(partials), tuning.FOLD_WIDTH)
        merged = cupy.empty((shares, features, statistic.doubles))
        fold.spread(
            shares * features, 128, partials, len(partials), features, inner, shares, merged
        )
        partials, inner = merged, 1
    return partials
