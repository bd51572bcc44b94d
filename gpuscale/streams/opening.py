"""Opens whatever a scaler is given: in memory, or lazy."""

from typing import Any

from gpuscale.inputs.arrays import read_array
from gpuscale.inputs.base import Data, InputOptions, is_instance
from gpuscale.inputs.labelled import read_labelled
from gpuscale.inputs.readers import read
from gpuscale.streams.lazy import read_lazy


def open_input(X: Any, options: InputOptions) -> Data:
    if isinstance(X, Data):
        return X
    if data := read_array(X, options):  # First, since a small array's call is mostly such tests.
        return data
    if is_instance(X, "xarray", "DataArray"):
        return read_labelled(X, options, open_input)
    return read_lazy(X, options) or read(X, options)
