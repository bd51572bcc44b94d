"""The columns to compare, each read by itself so that a bad one does not hide the others."""

from typing import Any, TypeAlias

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.errors import BadColumnError
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.frames import Series, places_of, selected_names
from gpuscale.inputs.integers import coarse_columns, require_resolution
from gpuscale.inputs.readers import as_table, read
from gpuscale.inputs.tables.base import FrameTable
from gpuscale.scalers.features import require_frame

Name: TypeAlias = str | int
Column: TypeAlias = np.ndarray | BadColumnError


def read_columns(X: Any, options: InputOptions) -> dict[Name, Column]:
    """Each column's values on the host, or why they are not numbers that float64 holds."""
    table = as_table(X)
    if table and table.names:
        names = table.names if options.columns is None else options.columns
        if callable(names):
            names = selected_names(table, names)
        places = zip(names, places_of(table, names), strict=True)
        return {name: _read_series(table.take([place]), options) for name, place in places}
    data = read(X, options)
    if not isinstance(data, Dense):
        raise TypeError(
            f"compare needs dense data in memory, not {type(X).__name__}: pass some of its rows "
            "or columns as an array."
        )
    require_frame(data)
    return dict(zip(data.labels or range(data.n_features), _columns_of(data), strict=True))


def _read_series(table: FrameTable, options: InputOptions) -> Column:
    try:
        return _columns_of(Series(table.native, options, table))[0]
    except BadColumnError as error:
        return error


def _columns_of(data: Dense) -> list[Column]:
    with data.scope():
        block = move(data.as_block(data.array), None)
    columns: list[Column] = [block[:, place].ravel() for place in range(data.n_features)]
    low, high = (end.reduce(block, (0, 2)).astype(np.float64) for end in (np.fmin, np.fmax))
    for place in coarse_columns(low, high):
        try:
            require_resolution({place: data.witnesses_of(place)})
        except BadColumnError as error:
            columns[place] = error
    return columns
