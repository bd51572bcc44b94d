"""Finds the adapter for a frame or a series."""

from collections.abc import Callable
from typing import Any

import narwhals as nw

from gpuscale.inputs.base import is_instance
from gpuscale.inputs.tables.arrow import ArrowTable
from gpuscale.inputs.tables.base import FrameTable, OtherTable
from gpuscale.inputs.tables.cudf import CudfTable
from gpuscale.inputs.tables.pandas import PandasTable
from gpuscale.inputs.tables.polars import PolarsTable

_FRAMES: list[tuple[str, str, Callable[[Any], FrameTable]]] = [
    ("pandas", "DataFrame", PandasTable),
    ("polars", "DataFrame", PolarsTable),
    ("pyarrow", "Table", ArrowTable),
    ("pyarrow", "RecordBatch", ArrowTable),
    ("cudf", "DataFrame", CudfTable),
]


def frame_as_table(X: Any) -> FrameTable | None:
    for library, name, adapter in _FRAMES:
        if is_instance(X, library, name):
            return adapter(X)
    if isinstance(X, nw.DataFrame):
        return frame_as_table(X.to_native())
    return OtherTable(X) if nw.dependencies.is_modin_dataframe(X) else None


def series_as_table(X: Any) -> FrameTable | None:
    """A series as the only column of a table. Its name is "" if it has none."""
    if isinstance(X, nw.Series):
        return series_as_table(X.to_native())
    if is_instance(X, "pyarrow", "Array") or is_instance(X, "pyarrow", "ChunkedArray"):
        import pyarrow as pa

        return ArrowTable(pa.table([X], names=[""]))
    if any(is_instance(X, name, "Series") for name in ("pandas", "polars", "cudf", "modin.pandas")):
        return frame_as_table(X.to_frame("" if X.name is None else X.name))
    return None
