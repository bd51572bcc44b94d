"""xarray's `DataArray`: its values are read as any others, and its labels are put back."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuscale.inputs.base import Data, InputOptions
from gpuscale.inputs.dense import feature_axis


def read_labelled(X: Any, options: InputOptions, read: Callable[[Any, InputOptions], Data]) -> Data:
    """`read` opens the array inside, which may be NumPy's, CuPy's or Dask's."""
    if isinstance(name := options.channel_axis, str):
        if name not in X.dims and X.ndim > 1 and not options.one_feature:
            raise ValueError(f"channel_axis={name!r} is not among the dimensions of X, {X.dims}.")
        if X.dims == (name,) and X.size > 1:
            raise ValueError(
                f"X has only the dimension {name!r}, and 1-D input is one feature. For one sample, "
                "use X.expand_dims('sample')."
            )
        options = replace(options, channel_axis=X.dims.index(name) if name in X.dims else None)
    values = X.data
    data = read(values, options)
    data.relabel = partial(_relabelled, X, values)
    if data.is_vector:
        data.is_series = X[X.dims[0]].dtype.kind not in "OUT"  # Strings may name a row's features.
    elif X.ndim > 1 and not options.one_feature:
        dimension = X.dims[feature_axis(X.ndim, options.channel_axis, options.estimator)]
        labels = X[dimension].values.tolist()
        # As a frame's names do, these keep features in another order from the wrong statistics.
        if all(isinstance(label, str) for label in labels):
            positions = options.positions(len(labels)) or range(len(labels))
            data.names = np.array([labels[position] for position in positions], object)
        elif dimension in X.coords:
            data.other_labels = labels
    return data


def _relabelled(X: Any, values: Any, result: Any) -> Any:
    # The encoding says how to pack the old values into a file, often as small integers.
    labelled = X if result is values else X.copy(deep=False, data=result)
    labelled.encoding = {}
    return labelled
