"""cuDF frames. Their values stay on the GPU."""

import sys
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from gpuscale.backends.dispatch import require_cupy
from gpuscale.floats import FLOAT64
from gpuscale.inputs.dense import float_dtype
from gpuscale.inputs.tables.base import (
    FrameTable,
    NewColumns,
    Numbers,
    each_column,
    not_numbers,
    number_dtypes,
)
from gpuscale.typing import Array


class CudfTable(FrameTable):
    def _take(self, places: Sequence[int]) -> Any:
        return self.native[[self.names[place] for place in places]]

    def series(self, place: int) -> Any:
        return self.native[self.names[place]]

    def to_narwhals(self) -> nw.DataFrame[Any]:
        frame: nw.DataFrame[Any] = nw.from_native(self.native.to_pandas(), eager_only=True)
        return frame

    def pandas_index(self) -> Any:
        return self.native.index.to_pandas()

    def stored_values(self, place: int) -> Array:
        series = self.series(place)
        return series.dropna().astype(_stored_dtype(series)).to_cupy()

    def numbers(self) -> Numbers:
        columns = [self.series(place) for place in range(len(self.names))]
        dtypes = list(map(_stored_dtype, columns))
        common = float_dtype(np.result_type(*set(dtypes)))
        matrix = require_cupy().empty((self.count_rows(), len(columns)), common, order="F")
        for place, series in enumerate(columns):
            # Only a float column can hold the NaN, and CuPy refuses a column that still has nulls.
            matrix[:, place] = series.astype(common).to_cupy(na_value=np.nan)
        return Numbers(matrix, dtypes, is_copy=True)

    def replace(self, new: Sequence[NewColumns]) -> Any:
        cudf = sys.modules["cudf"]

        frame = self.native.copy()
        for place, values in each_column(new):
            old = self.series(place)
            packed = require_cupy().ascontiguousarray(values)
            series = cudf.Series(packed, index=frame.index, nan_as_null=False)
            frame[self.names[place]] = series.mask(old.isna()) if old.null_count else series
        return frame


def _stored_dtype(series: Any) -> np.dtype[Any]:
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        dtype = dtype.categories.dtype
    if dtypes := number_dtypes([dtype]):
        return dtypes[0]
    if dtype.name.startswith("decimal"):
        return FLOAT64
    raise not_numbers(series.name, f"its dtype is {dtype}")
