"""Finds the reader for a collection whose rows are computed on demand."""

from typing import Any

from gpuscale.inputs.base import Data, InputOptions, is_instance


def read_lazy(X: Any, options: InputOptions) -> Data | None:
    if is_instance(X, "polars", "LazyFrame"):
        from gpuscale.streams.polars import PolarsLazyFrame

        return PolarsLazyFrame(X, options)
    is_array = is_instance(X, "dask.array", "Array")
    if is_array or any(is_instance(X, "dask.dataframe", name) for name in ("DataFrame", "Series")):
        from gpuscale.streams.dask import DaskArray, DaskFrame

        return DaskArray(X, options) if is_array else DaskFrame(X, options)
    return None
