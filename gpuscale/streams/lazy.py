"""Finds the reader for a collection whose rows are computed on demand."""

import sys
from typing import Any

from gpuscale.inputs.base import Data, InputOptions


def read_lazy(X: Any, options: InputOptions) -> Data | None:
    is_array = isinstance(X, getattr(sys.modules.get("dask.array"), "Array", ()))
    frames = sys.modules.get("dask.dataframe")
    if not (is_array or (frames and isinstance(X, frames.DataFrame | frames.Series))):
        return None
    from gpuscale.streams.dask import DaskArray, DaskFrame

    return DaskArray(X, options) if is_array else DaskFrame(X, options)
