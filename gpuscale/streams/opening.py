"""Opens whatever a scaler is given: in memory, or lazy."""

from typing import Any

from gpuscale.inputs.arrays import read_array
from gpuscale.inputs.base import Data, InputOptions, is_instance
from gpuscale.inputs.labelled import read_labelled
from gpuscale.inputs.readers import read


def open_input(X: Any, options: InputOptions) -> Data:
    if isinstance(X, Data):
        return X
    if data := read_array(X, options):  # First, since a small array's call is mostly such tests.
        return data
    if is_instance(X, "xarray", "DataArray"):
        return read_labelled(X, options, open_input)
    if is_instance(X, "polars", "LazyFrame"):
        from gpuscale.streams.polars import PolarsLazyFrame

        return PolarsLazyFrame(X, options)
    is_array = is_instance(X, "dask.array", "Array")
    if is_array or any(is_instance(X, "dask.dataframe", name) for name in ("DataFrame", "Series")):
        from gpuscale.streams.dask import DaskArray, DaskFrame

        return DaskArray(X, options) if is_array else DaskFrame(X, options)
    return read(X, options)
