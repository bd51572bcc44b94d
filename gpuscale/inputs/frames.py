"""pandas, Polars and PyArrow frames and series, through narwhals. Columns stay columns."""

import sys
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from gpuscale.backends.base import Flags
from gpuscale.inputs.base import Data, InputOptions, require_samples
from gpuscale.inputs.columnar import (
    DTypes,
    column_values,
    replace_columns,
    select_columns,
    stored_values,
    to_matrix,
)
from gpuscale.inputs.dense import Dense, float_dtype
from gpuscale.inputs.integers import is_wide
from gpuscale.inputs.placement import apply_map
from gpuscale.inputs.sparse import Sparse
from gpuscale.maps import Map, Quantile
from gpuscale.typing import Array


def _feature_names(columns: list[Any]) -> np.ndarray | None:
    """scikit-learn's rule: names count if all are strings, and a mixture is an error."""
    strings = [issubclass(kind, str) for kind in set(map(type, columns))]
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
    def labels(self) -> list[Any] | None:
        return self.frame.columns

    def can_overwrite(self) -> bool:
        return False

    def _has_wide_integers(self) -> bool:
        return any(map(is_wide, set(self.dtypes)))

    def _stored_column(self, column: int) -> Array:
        return stored_values(self.frame[:, column])


class Series(_Columns):
    """One feature, whose name only messages use."""

    is_series = True

    def __init__(self, original: Any, options: InputOptions, series: nw.Series[Any]) -> None:
        values, dtype = column_values(series)
        self.frame, self.dtypes = series.alias("values").to_frame(), [dtype]
        super().__init__(original, options, values)
        self.name = series.name

    @property
    def labels(self) -> list[Any] | None:
        return [self.name] if self.name else None


class Frame(_Columns):
    """A frame whose columns are all scaled. As in scikit-learn, the result is an array."""

    def __init__(self, original: Any, options: InputOptions, frame: nw.DataFrame[Any]) -> None:
        require_samples(frame.shape, frame.shape[1], options.estimator)
        self.frame, self.names = frame, _feature_names(frame.columns)
        matrix, self.dtypes = to_matrix(frame)
        super().__init__(original, options, matrix)
        if self.axis != 1:
            raise ValueError("A frame's features are its columns: leave channel_axis at None.")

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        if isinstance(map, Quantile) and not map.inverse and self._narrow_columns():
            map = self._rounded_as_stored(map)
        # Columns of several dtypes or buffers were gathered in a copy, which can hold the result.
        memory, is_pandas = self.array.flags, self.frame.implementation.is_pandas_like()
        gathered = memory.owndata or not is_pandas or len(set(self.dtypes)) > 1
        if gathered and memory.writeable and self.array.dtype == self.result_dtype:
            out, block = self.array, self.as_block(self.array)
            flags = apply_map(map, block, block, self.options.device, check)
        else:
            out, flags = super().apply(map, copy, check)
        if flags and Flags.NO_PREIMAGE in flags and self._narrow_columns():
            flags = self._invert_as_stored(map, self.as_block(out))
        return out, flags

    def raise_for_bad_input(self, map: Map) -> None:
        self.array = to_matrix(self.frame)[0]  # The result may have been written over it.
        super().raise_for_bad_input(map)

    def _reread(self) -> Array:
        return self.as_block(to_matrix(self.frame)[0])

    def _narrow_columns(self) -> dict[np.dtype[Any], np.ndarray]:
        """Masks of the columns whose floats the matrix has widened."""
        narrow = (d for d in set(self.dtypes) if d.kind == "f" and d != self.array.dtype)
        return {dtype: np.array([stored == dtype for stored in self.dtypes]) for dtype in narrow}

    def _rounded_as_stored(self, map: Quantile) -> Map:
        """Quantiles rounded as each column was, so that its ties keep their rank."""
        key = ("columns", *self.dtypes)
        if key not in map.cache:
            quantiles = map.quantiles.copy()
            for dtype, chosen in self._narrow_columns().items():
                quantiles[:, chosen] = map.table(quantiles.dtype, dtype)[:, chosen]
            map.cache[key] = replace(map, quantiles=quantiles)
        rounded: Map = map.cache[key]
        return rounded

    def _invert_as_stored(self, map: Map, out: Array) -> Flags:
        """Redo the narrow columns: what counts as on the domain's edge depends on the dtype."""
        block = self._reread()
        for dtype, chosen in self._narrow_columns().items():
            narrow = np.where(chosen[:, None], block, np.nan).astype(dtype)
            apply_map(map, narrow, narrow, self.options.device, check=False)
            out[:, chosen] = narrow[:, chosen]
        return Flags.NO_PREIMAGE if (np.isnan(out) > np.isnan(block)).any() else Flags.NONE


class Selection(Frame):
    """The named columns of a frame. The result is the frame, with those columns replaced."""

    def __init__(self, original: Any, options: InputOptions, whole: nw.DataFrame[Any]) -> None:
        super().__init__(original, options, select_columns(whole, options.columns or ()))
        self.whole = whole
        self.frame_columns = np.fromiter(whole.columns, object)

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """Integers come back as float64, even beside a narrower float."""
        return np.result_type(*map(float_dtype, set(self.dtypes)))

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        out, flags = super().apply(map, copy, check)
        columns = [
            values.astype(float_dtype(dtype), copy=False)
            for values, dtype in zip(out.T, self.dtypes, strict=True)
        ]
        result = replace_columns(self.whole, self.frame, columns)
        if _is_record_batch(self.original):
            (result,) = result.combine_chunks().to_batches()
        return result, flags


def _is_record_batch(X: Any) -> bool:
    """Parquet readers give these, and narwhals takes only tables."""
    return isinstance(X, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))


def _is_all_sparse(frame: Any) -> bool:
    """Whether a pandas frame stores only non-zeros, as `get_dummies(sparse=True)` does."""
    fills = {getattr(dtype, "fill_value", None) for dtype in set(frame.dtypes.tolist())}
    return fills == {0}


def wrap(X: Any) -> Any:
    """X in narwhals, if it is a frame or a series."""
    if _is_record_batch(X):
        X = sys.modules["pyarrow"].Table.from_batches([X])
    return nw.from_native(X, allow_series=True, pass_through=True)


def read_frame(X: Any, options: InputOptions) -> Data | None:
    wrapped = wrap(X)
    if isinstance(wrapped, nw.Series):
        return Series(X, options, wrapped)
    if isinstance(wrapped, nw.DataFrame):
        if options.columns is not None:
            return Selection(X, options, wrapped)
        if wrapped.implementation.is_pandas() and _is_all_sparse(X):
            data = Sparse(X.sparse.to_coo(), options, scipy.sparse)
            data.names = _feature_names(wrapped.columns)
            return data
        return Frame(X, options, wrapped)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"{options.estimator} cannot read a lazy frame: collect it, or use fit_batches."
        )
    return None
