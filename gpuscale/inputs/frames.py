"""pandas, Polars and PyArrow frames and series, through narwhals. Columns stay columns."""

import sys
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from gpuscale.backends.base import Flags
from gpuscale.inputs.base import Data, Reading, require_samples
from gpuscale.inputs.columnar import (
    DTypes,
    column_values,
    replace_columns,
    select_columns,
    to_matrix,
)
from gpuscale.inputs.dense import Dense, float_dtype
from gpuscale.inputs.integers import is_wide
from gpuscale.inputs.placement import apply_map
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


class _Columns(Dense):
    """Columns of a frame, converted to `array`. `dtypes` are those they are stored in."""

    frame: nw.DataFrame[Any]
    dtypes: DTypes

    @property
    def writable(self) -> bool:
        return False

    def _has_wide_integers(self) -> bool:
        return any(map(is_wide, set(self.dtypes)))

    def _stored_column(self, column: int) -> Array:
        return self.frame[:, column].drop_nulls().to_numpy()


class Series(_Columns):
    """One unnamed feature."""

    def __init__(self, original: Any, reading: Reading, series: nw.Series[Any]) -> None:
        values, dtype = column_values(series)
        self.frame, self.dtypes = series.alias("values").to_frame(), [dtype]
        super().__init__(original, reading, values)


class Frame(_Columns):
    """A frame whose columns are all scaled. As in scikit-learn, the result is an array."""

    def __init__(self, original: Any, reading: Reading, frame: nw.DataFrame[Any]) -> None:
        require_samples(frame.shape, frame.shape[1], reading.estimator)
        self.frame, self.names = frame, _feature_names(frame.columns)
        matrix, self.dtypes = to_matrix(frame)
        super().__init__(original, reading, matrix)
        if self.axis != 1:
            raise ValueError("A frame's features are its columns: leave channel_axis at None.")

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        # Columns of several dtypes or buffers were gathered in a copy, which can hold the result.
        gathered = not self.frame.implementation.is_pandas_like() or len(set(self.dtypes)) > 1
        if gathered and self.array.dtype == self.result_dtype and self.array.flags.writeable:
            block = self.as_block(self.array)
            return self.array, apply_map(map, block, block, self.reading.device, check)
        return super().apply(map, copy, check)


class Selection(Frame):
    """The named columns of a frame. The result is the frame, with those columns replaced."""

    def __init__(self, original: Any, reading: Reading, whole: nw.DataFrame[Any]) -> None:
        places = {name: place for place, name in enumerate(whole.columns)}
        wanted = reading.columns or ()
        if missing := [name for name in wanted if name not in places]:
            raise ValueError(f"X lacks {missing}, which the 'columns' parameter names.")
        super().__init__(
            original, reading, select_columns(whole, [places[name] for name in wanted])
        )
        self.whole = whole
        self.frame_columns = np.fromiter(places, object)

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        out, flags = super().apply(map, copy, check)
        columns = [
            values.astype(float_dtype(dtype), copy=False)
            for values, dtype in zip(out.T, self.dtypes, strict=True)
        ]
        return replace_columns(self.whole, self.frame, columns), flags


def _is_all_sparse(frame: Any) -> bool:
    """Whether a pandas frame stores only non-zeros, as `get_dummies(sparse=True)` does."""
    fills = {getattr(dtype, "fill_value", None) for dtype in set(frame.dtypes.tolist())}
    return fills == {0}


def read_frame(X: Any, reading: Reading) -> Data | None:
    if isinstance(X, getattr(sys.modules.get("pyarrow"), "RecordBatch", ())):
        X = sys.modules["pyarrow"].Table.from_batches([X])  # What Parquet readers give.
    wrapped = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return Series(X, reading, wrapped)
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
