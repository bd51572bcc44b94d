"""Applies a map in one launch: a raw kernel on contiguous blocks, an elementwise one on others."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import cupy
import numpy as np

from gpuscale.backends.cuda import tables, tuning
from gpuscale.backends.cuda.elementwise import apply_elementwise
from gpuscale.backends.cuda.kernels import Launch, card, kernel
from gpuscale.backends.cuda.layout import (
    Geometry,
    Triple,
    ceil_div,
    contiguous_strides,
    element_strides,
    grid_layout,
    tiled_launch,
    widest_tile,
)
from gpuscale.backends.cuda.norms import norm_launch
from gpuscale.maps import Affine, Map, Quantile, UnitNorm
from gpuscale.typing import Array

DType: TypeAlias = np.dtype[Any]

_REMEMBERED_LAUNCHES = 64


def apply(map: Map, block: Array, out: Array, device: int, report: int) -> None:
    """A contiguous block may be (rows, features), which spares a small batch two reshapes."""
    shape: Any = block.shape if block.ndim == 3 else (*block.shape, 1)
    if block.flags.c_contiguous and out.flags.c_contiguous:
        x, z = block.data.ptr, out.data.ptr
        aligned = not (x | z) % tuning.PACK_BYTES
        prepare(map, shape, block.dtype, out.dtype, device, aligned)(x, z, None, report)
    elif isinstance(map, UnitNorm):
        strides = element_strides(block), element_strides(out)
        launch = norm_launch(map, shape, *strides, block.dtype, out.dtype, device, 1)
        launch(block.data.ptr, out.data.ptr, None, report)
    else:
        element_strides(block)  # refuses strides that split a value
        apply_elementwise(map, block, out, device, report)


def prepare(
    map: Map, shape: Triple, source: DType, result: DType, device: int, aligned: bool = True
) -> Callable[..., None]:
    """`launch(x, out, stream)` for the addresses of contiguous blocks on the current device."""
    launches = map.cache.setdefault("cuda launches", {})
    key = (shape, source, result, device, aligned)
    launch: Callable[..., None] | None = launches.get(key)
    if launch is None:
        if len(launches) >= _REMEMBERED_LAUNCHES:
            launches.clear()
        launch = _contiguous_launch(map, shape, source, result, device, aligned)
        if isinstance(launch, Launch):  # the other kind holds the map, and would make a cycle
            launches[key] = launch
    return launch


def _contiguous_launch(
    map: Map, shape: Triple, source: DType, result: DType, device: int, aligned: bool
) -> Callable[..., None]:
    strides = contiguous_strides(shape)
    geometry = Geometry.of(shape, strides)
    itemsize = max(source.itemsize, result.itemsize)
    pack = tuning.PACK_BYTES // itemsize if aligned else 1
    if isinstance(map, UnitNorm):
        return norm_launch(map, shape, strides, strides, source, result, device, pack)

    formula = tables.formula(map, source, result)
    table, wide_table = tables.on_device(map, source, result, device)
    if isinstance(map, Quantile):
        levels, limit = len(table), card(device).shared_bytes
        column_bytes = levels * table.itemsize
        if column_bytes > limit:
            return partial(_apply_by_address, map, shape, source, result, device)
        rank = kernel(
            device,
            "rank_map.cu",
            "rank_columns",
            formula,
            source,
            result,
            tuning.RANK_BATCH[table.itemsize],
        )
        # A small batch is quickest in many blocks with little to load.
        worthwhile = geometry.features * geometry.rows // (card(device).processors * levels)
        tile = widest_tile(geometry, column_bytes, min(limit, worthwhile * column_bytes))
        tiled = tiled_launch(geometry, rank, tile, levels, tile * column_bytes)
        arguments = (tiled.layout, table, levels)
        return Launch(rank, tiled.blocks, tiled.threads, arguments, tiled.shared)

    # Each lane holds its own parameters, and the other maps have too many for eight lanes.
    pack = pack if isinstance(map, Affine) else min(pack, 4)
    batch = min(tuning.MAP_BYTES // (pack * itemsize), 8)
    columns = kernel(device, "map.cu", "map_columns", formula, source, result, pack, batch)
    threads = max(
        columns.resident_blocks(tuning.THREADS) * tuning.THREADS,
        geometry.features * geometry.rows // (pack * batch * tuning.MAP_BATCHES),
    )
    layout = grid_layout(geometry, pack, batch, threads)
    blocks = ceil_div(layout.threads, tuning.THREADS)
    return Launch(columns, blocks, tuning.THREADS, (layout.packed(), table, wide_table))


def _apply_by_address(
    map: Map,
    shape: Triple,
    source: DType,
    result: DType,
    device: int,
    x: int,
    out: int,
    stream: Any = None,
    report: int = 0,
) -> None:
    """For a quantile table too long for shared memory."""

    def view(address: int, dtype: DType) -> Array:
        memory = cupy.cuda.UnownedMemory(
            address, int(np.prod(shape)) * dtype.itemsize, None, device
        )
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    with stream or cupy.cuda.get_current_stream():
        apply_elementwise(map, view(x, source), view(out, result), device, report)
