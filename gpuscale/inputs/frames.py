"""pandas, Polars and PyArrow frames and series, through narwhals. Columns stay columns."""

import sys
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from gpuscale.backends.base import Flags
from gpuscale.errors import BadColumnError
from gpuscale.inputs.arrays import numeric
from gpuscale.inputs.base import Data, Reading, require_samples
from gpuscale.inputs.dense import Dense, float_dtype
from gpuscale.inputs.sparse import Sparse
from gpuscale.maps import Map
from gpuscale.typing import Array


def _feature_names(columns: list[Any]) -> np.ndarray | None:
    """scikit-learn's rule: names count if all are strings, and a mixture is an error."""
    strings = [isinstance(name, str) for name in columns]
    if all(strings):
        return np.array(columns, dtype=object)
    if any(strings):
        raise TypeError(
            "Feature names are only supported if all input features have string names, but your "
            f"input has {sorted({type(name).__qualname__ for name in columns})} as feature name / "
            "column name types. Convert them with X.columns = X.columns.astype(str)."
        )
    return None


def _values(series: nw.Series[Any]) -> np.ndarray:
    """A column's numbers, with NaN for null."""
    try:
        if not (series.null_count() and not series.dtype.is_float()):
            return np.asarray(numeric(series.to_numpy()))
        present = ~series.is_null().to_numpy().astype(bool)
        values = np.full(len(series), np.nan)
        values[present] = numeric(series.drop_nulls().to_numpy())
        return values
    except ValueError as error:
        raise BadColumnError(
            series.name,
            f"values that are not real numbers ({str(error).rstrip('.')})",
            "Convert it, or name the columns to scale with columns=.",
        ) from error


def _shared_block(frame: nw.DataFrame[Any]) -> np.ndarray | None:
    """A pandas frame of one NumPy dtype as an array: a view, where pandas holds one block."""
    if frame.implementation.is_pandas():
        native = frame.to_native()
        dtype, *others = set(native.dtypes)
        if not others and isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            return np.asarray(numeric(native.to_numpy()))
    return None


class Frame(Dense):
    """A frame whose columns are all scaled. As in scikit-learn, the result is an array."""

    def __init__(self, original: Any, reading: Reading, frame: nw.DataFrame[Any]) -> None:
        require_samples(frame.shape, frame.shape[1], reading.estimator)
        self.frame = frame
        array = _shared_block(frame)
        if array is None:
            columns = [_values(series) for series in frame.iter_columns()]
            self.dtypes = [column.dtype for column in columns]
            array = np.array(columns, np.result_type(*set(self.dtypes))).T
        else:
            self.dtypes = [array.dtype] * array.shape[1]
        super().__init__(original, reading, array)
        if self.axis != 1:
            raise ValueError("A frame's features are its columns: leave channel_axis at None.")
        self.names = _feature_names(frame.columns)

    @property
    def writable(self) -> bool:
        return False

    def _has_wide_integers(self) -> bool:
        return any(dtype.itemsize == 8 for dtype in self.dtypes) and any(
            dtype in (nw.Int64, nw.UInt64) for dtype in self.frame.schema.values()
        )

    def _stored_column(self, column: int) -> Array:
        return self.frame[:, column].drop_nulls().to_numpy()


class Selection(Frame):
    """The named columns of a frame. The result is the frame, with those columns replaced."""

    def __init__(self, original: Any, reading: Reading, whole: nw.DataFrame[Any]) -> None:
        places = {name: place for place, name in enumerate(whole.columns)}
        wanted = reading.columns or ()
        if missing := [name for name in wanted if name not in places]:
            raise ValueError(f"X lacks {missing}, which the 'columns' parameter names.")
        super().__init__(original, reading, whole[:, [places[name] for name in wanted]])
        self.whole = whole
        self.frame_columns = np.array(whole.columns, dtype=object)

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        out, flags = super().apply(map, copy, check)
        scaled = [
            _replacement(series, values.astype(float_dtype(dtype), copy=False))
            for series, values, dtype in zip(
                self.frame.iter_columns(), out.T, self.dtypes, strict=True
            )
        ]
        return self.whole.with_columns(scaled).to_native(), flags


def _replacement(series: nw.Series[Any], values: np.ndarray) -> nw.Series[Any]:
    """New values for a column, null where it was null."""
    native = series.to_native()
    if series.implementation.is_pandas():
        import pandas as pd

        stored: Any = values
        if isinstance(native.dtype, pd.ArrowDtype):
            import pyarrow as pa

            stored = pd.arrays.ArrowExtensionArray(pa.array(values, mask=native.isna().to_numpy()))
        elif getattr(native.dtype, "na_value", None) is pd.NA:
            stored = pd.arrays.FloatingArray(values, native.isna().to_numpy(copy=True))
        native = pd.Series(stored, native.index, name=native.name, copy=False)
        return nw.from_native(native, series_only=True)
    new = nw.Series.from_numpy(series.name, values, backend=series.implementation)
    if series.null_count():
        kept = nw.when(~series.is_null()).then(new).alias(series.name)
        return new.to_frame().select(kept).get_column(series.name)
    return new


class _Column(Frame):
    """A series: one unnamed feature."""

    def __init__(self, original: Any, reading: Reading, series: nw.Series[Any]) -> None:
        self.frame = series.alias("values").to_frame()
        Dense.__init__(self, original, reading, _values(series))
        self.dtypes = [self.array.dtype]


def _is_all_sparse(frame: Any) -> bool:
    """Whether a pandas frame stores only non-zeros, as `get_dummies(sparse=True)` does."""
    return {getattr(dtype, "fill_value", None) for dtype in set(frame.dtypes)} == {0}


def read_frame(X: Any, reading: Reading) -> Data | None:
    if isinstance(X, getattr(sys.modules.get("pyarrow"), "RecordBatch", ())):
        X = sys.modules["pyarrow"].Table.from_batches([X])  # What Parquet readers give.
    wrapped = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return _Column(X, reading, wrapped)
    if isinstance(wrapped, nw.DataFrame):
        if reading.columns is not None:
            return Selection(X, reading, wrapped)
        if wrapped.implementation.is_pandas() and _is_all_sparse(X):
            data = Sparse(X.sparse.to_coo(), reading, scipy.sparse)
            data.names = _feature_names(wrapped.columns)
            return data
        return Frame(X, reading, wrapped)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"{reading.estimator} cannot read a lazy frame: collect it, or use fit_batches."
        )
    return None
