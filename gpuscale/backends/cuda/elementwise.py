"""Applies a column map to blocks of any strides, through CuPy's ElementwiseKernel."""

from functools import cache

import cupy
import numpy as np

from gpuscale.backends.cuda import tables
from gpuscale.backends.cuda.kernels import OPTIONS, source
from gpuscale.maps import Map, Quantile
from gpuscale.typing import Array


@cache
def _kernel(formula: str, ranks: bool) -> cupy.ElementwiseKernel:
    call = (
        f"rank_value<{formula}, Z>(x, &table[0], levels, features, column, flags)"
        if ranks
        else f"map_value<{formula}, Z>(x, &table[0], (const double*)wide_table, "
        "features, column, flags)"
    )
    return cupy.ElementwiseKernel(
        "X x, int32 column, raw R table, uint64 wide_table, int64 levels, int64 features, "
        "uint64 report",
        "Z z",
        f"int flags = 0; z = {call}; raise_flags((int*)report, flags);",
        "map_strided",
        preamble=source("ranks.cuh" if ranks else "formulas.cuh"),
        options=OPTIONS,
    )


def apply_elementwise(map: Map, block: Array, out: Array, device: int, report: int) -> None:
    table, wide_table = tables.on_device(map, block.dtype, out.dtype, device)
    features, key = block.shape[1], ("cuda columns", device)
    if key not in map.cache:
        map.cache[key] = cupy.asarray(np.arange(features, dtype=np.int32), blocking=True)
    columns = map.cache[key].reshape(1, features, 1)

    # CuPy walks the last axis fastest, so that should be the output's nearest.
    axes = sorted(range(3), key=lambda axis: -abs(out.strides[axis]))
    _kernel(tables.formula(map, block.dtype, out.dtype, "i64"), isinstance(map, Quantile))(
        block.transpose(axes),
        columns.transpose(axes),
        table,
        0 if wide_table is None else wide_table.data.ptr,
        len(table),
        features,
        report,
        out.transpose(axes),
    )
