"""Polars frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuscale.inputs.dense import float_dtype
from gpuscale.inputs.tables.base import (
    TALL,
    FrameTable,
    NewColumns,
    Numbers,
    each_column,
    gather,
    number_dtypes,
)


class PolarsTable(FrameTable):
    def _take(self, places: Sequence[int]) -> Any:
        return type(self.native)([self.series(place) for place in places])

    def series(self, place: int) -> Any:
        return self.native.to_series(place)

    def numbers(self) -> Numbers:
        frame = self.native
        # Their classes tell Polars' numbers apart, and compare much faster than the dtypes do.
        dtypes = number_dtypes(list(map(type, frame.dtypes)))
        if dtypes is None:
            return super().numbers()
        if len(frame) >= TALL and len(set(dtypes)) > 1:
            return gather(frame.get_columns(), dtypes)
        matrix, common = frame.to_numpy(order="fortran"), np.result_type(*set(dtypes))
        if matrix.dtype != common:  # Nulls turn small integers into float32, booleans into objects.
            matrix = matrix.astype(float_dtype(common))
        # A view of Polars' own memory is read-only.
        return Numbers(matrix, dtypes, is_copy=matrix.flags.writeable)

    def replace(self, new: Sequence[NewColumns]) -> Any:
        import polars as pl

        columns = []
        for place, values in each_column(new):
            old = self.series(place)
            series = pl.Series("values", values)
            if old.null_count():
                # Polars may read the real name as a pattern.
                series = series.scatter(old.alias("values").is_null().arg_true(), None)
            columns.append(series.alias(old.name))
        return self.native.with_columns(columns)
