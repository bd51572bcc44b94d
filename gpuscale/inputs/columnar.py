"""A frame's columns to a column-major matrix, and back.

narwhals reads any column of any library, but at a cost for each that would outweigh the scaling
of a small or wide frame. So plain numbers take their own library's conversion.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np

from gpuscale.backends.cpu import threads
from gpuscale.errors import BadColumnError
from gpuscale.floats import FLOAT64
from gpuscale.inputs.arrays import numeric
from gpuscale.inputs.dense import float_dtype

DTypes: TypeAlias = list[np.dtype[Any]]

NUMBERS = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}
NUMBERS |= {"boolean": NUMBERS["bool"], "float": NUMBERS["float32"], "double": FLOAT64}
"""By the names that the three libraries give them, in lower case."""

TALL = 1 << 15
"""From this many rows, copying the columns on threads outweighs the cost for each."""


def _number_dtypes(native_dtypes: list[Any]) -> DTypes | None:
    """The columns' NumPy dtypes, if all hold plain numbers."""
    names = {d: str(d).lower().removesuffix("[pyarrow]") for d in set(native_dtypes)}
    if not set(names.values()) <= NUMBERS.keys():
        return None
    return list(map({d: NUMBERS[name] for d, name in names.items()}.__getitem__, native_dtypes))


def _gather(columns: Sequence[Any], common: np.dtype[Any]) -> np.ndarray:
    """A new float matrix of any library's series."""
    matrix = np.empty((len(columns[0]), len(columns)), float_dtype(common), order="F")

    def copy(place: int) -> None:
        matrix[:, place] = columns[place].to_numpy()

    threads.run(copy, range(len(columns)), alone=len(matrix) < TALL)
    return matrix


def _from_pandas(frame: Any, common: np.dtype[Any], native_dtypes: list[Any]) -> np.ndarray:
    if not all(isinstance(dtype, np.dtype) for dtype in set(native_dtypes)):
        return np.asarray(frame.to_numpy(float_dtype(common), na_value=np.nan))
    if len(frame) >= TALL:
        columns = [series for _, series in frame.items()]
        if len({id(series.to_numpy().base) for series in columns}) > 1:
            return _gather(columns, common)
    return np.asarray(frame.to_numpy(common))  # A view, where pandas holds one block.


def _from_polars(frame: Any, common: np.dtype[Any], native_dtypes: list[Any]) -> np.ndarray:
    if len(frame) >= TALL and len(set(native_dtypes)) > 1:
        return _gather(frame.get_columns(), common)
    matrix: np.ndarray = frame.to_numpy(order="fortran")
    # Nulls turn small integers into float32, and booleans into objects.
    return matrix if matrix.dtype == common else matrix.astype(float_dtype(common))


def _from_arrow(table: Any, common: np.dtype[Any], native_dtypes: list[Any]) -> np.ndarray:
    return _gather(table.columns, common)


_READERS: dict[nw.Implementation, tuple[Callable[[Any], Any], Callable[..., np.ndarray]]] = {
    nw.Implementation.PANDAS: (lambda frame: frame.dtypes.tolist(), _from_pandas),
    # Their classes tell Polars' numbers apart, and compare much faster than the dtypes do.
    nw.Implementation.POLARS: (lambda frame: list(map(type, frame.dtypes)), _from_polars),
    nw.Implementation.PYARROW: (lambda table: table.schema.types, _from_arrow),
}


def stored_values(series: nw.Series[Any]) -> np.ndarray:
    """A column's values without its nulls, and without rounding."""
    present = series.drop_nulls()
    if series.dtype in (nw.Int128, nw.UInt128):
        return np.array(present.to_list(), object)
    return present.to_numpy()


def column_values(series: nw.Series[Any]) -> tuple[np.ndarray, np.dtype[Any]]:
    """A column's numbers with NaN for null, and the dtype that they are stored in."""
    try:
        stored = stored_values(series)
        if stored.ndim > 1:
            raise ValueError("each is a list or a record")
        present = numeric(stored)
    except (TypeError, ValueError) as error:
        raise BadColumnError(
            series.name,
            f"values that are not real numbers ({str(error).rstrip('.')})",
            "Convert it, or name the columns to scale with columns=.",
        ) from error
    dtype = stored.dtype if stored.dtype == object else present.dtype
    if len(present) == len(series):
        return present, dtype
    values = np.full(len(series), np.nan, float_dtype(dtype))
    values[~series.is_null().to_numpy().astype(bool)] = present
    return values, dtype


def to_matrix(frame: nw.DataFrame[Any]) -> tuple[np.ndarray, DTypes]:
    """The frame's numbers with NaN for null, and each column's own dtype."""
    if frame.implementation in _READERS:
        dtypes_of, convert = _READERS[frame.implementation]
        native_dtypes = dtypes_of(frame.to_native())
        if dtypes := _number_dtypes(native_dtypes):
            return convert(frame.to_native(), np.result_type(*set(dtypes)), native_dtypes), dtypes
    columns, stored = zip(*map(column_values, frame.iter_columns()), strict=True)
    common = np.result_type(*{column.dtype for column in columns})
    return np.array(columns, common).T, list(stored)


def select_columns(frame: nw.DataFrame[Any], names: Sequence[Any]) -> nw.DataFrame[Any]:
    place_of = {name: place for place, name in enumerate(frame.columns)}
    if missing := [name for name in names if name not in place_of]:
        raise ValueError(f"X lacks {missing}, which the 'columns' parameter names.")
    places = [place_of[name] for name in names]
    if not frame.implementation.is_polars():
        return frame[:, places]
    # Polars' own selection reads a name such as "*" as a pattern.
    native = frame.to_native()
    return nw.from_native(type(native)([native.to_series(place) for place in places]))


def _into_pandas(whole: Any, old: Any, columns: list[np.ndarray]) -> Any:
    import pandas as pd

    def like(name: Any, dtype: Any, values: np.ndarray) -> Any:
        if isinstance(dtype, pd.ArrowDtype):
            return pd.arrays.ArrowExtensionArray(_arrow(values, old[name].isna().to_numpy()))
        if getattr(dtype, "na_value", None) is pd.NA:
            return pd.arrays.FloatingArray(values, old[name].isna().to_numpy(copy=True))
        return values

    arrays = dict(zip(old.columns, map(like, old.columns, old.dtypes, columns), strict=True))
    parts = [whole.drop(columns=old.columns), pd.DataFrame(arrays, whole.index)]
    return pd.concat(parts, axis=1).reindex(columns=whole.columns).__finalize__(whole)


def _arrow(values: np.ndarray, nulls: np.ndarray | None) -> Any:
    import pyarrow as pa

    return pa.array(values, mask=nulls)


def _into_arrow(whole: Any, old: Any, columns: list[np.ndarray]) -> Any:
    import pyarrow as pa

    arrays, fields = whole.columns, list(whole.schema)
    places = {field.name: place for place, field in enumerate(fields)}
    for name, values in zip(old.column_names, columns, strict=True):
        place = places[name]
        nulls = arrays[place].is_null().to_numpy() if arrays[place].null_count else None
        arrays[place] = _arrow(values, nulls)
        fields[place] = fields[place].with_type(arrays[place].type)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, whole.schema.metadata))


def _into_series(series: nw.Series[Any], values: np.ndarray) -> Any:
    new = nw.Series.from_numpy(series.name, values, backend=series.implementation)
    if not series.null_count():
        return new
    present = ~series.alias("values").is_null()  # Polars may read the real name as a pattern.
    return nw.when(present).then(new).alias(series.name)


def replace_columns(
    whole: nw.DataFrame[Any], old: nw.DataFrame[Any], columns: list[np.ndarray]
) -> Any:
    """The native frame with new values in the columns of `old`, null where those were null."""
    if whole.implementation.is_pandas():
        return _into_pandas(whole.to_native(), old.to_native(), columns)
    if whole.implementation.is_pyarrow():
        return _into_arrow(whole.to_native(), old.to_native(), columns)
    return whole.with_columns(list(map(_into_series, old.iter_columns(), columns))).to_native()
