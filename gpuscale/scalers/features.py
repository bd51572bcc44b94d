"""Feature counts, names and output containers, by scikit-learn's rules and in its words."""

from collections.abc import Set
from typing import Any

import narwhals as nw
import numpy as np

from gpuscale.errors import warn
from gpuscale.inputs.base import Data, reshape_error
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.readers import host_array
from gpuscale.private_apis import _get_output_config, _wrap_data_with_container

NAMES_SHOWN = 5


def column_names(columns: Any) -> tuple[Any, ...] | None:
    """The `columns` parameter, checked."""
    if columns is None:
        return None
    names = tuple(columns.tolist() if isinstance(columns, np.ndarray) else columns)
    # A set's order differs between processes, and a mask would pass for the names 0 and 1.
    is_mask = any(isinstance(name, bool | np.bool_) for name in names)
    if not names or len(set(names)) < len(names) or is_mask or isinstance(columns, Set):
        raise ValueError(f"The 'columns' parameter must list distinct names. Got {columns!r}.")
    return names


def _listed(title: str, names: set[str]) -> str:
    shown = sorted(names)[:NAMES_SHOWN] + ["..."] * (len(names) > NAMES_SHOWN)
    return f"{title}:\n" + "".join(f"- {name}\n" for name in shown) if names else ""


def require_frame(data: Data) -> None:
    if data.options.columns is not None and data.frame_columns is None:
        raise ValueError("The 'columns' parameter needs X to be a frame.")


def check_features(scaler: Any, data: Data, n_features: int | None, warns: bool = True) -> None:
    """Hold data to the fitted names and count. `warns` is for names on one side only."""
    fitted, given = getattr(scaler, "feature_names_in_", None), data.names
    name = type(scaler).__name__
    if n_features is None and data.options.columns is not None:
        require_frame(data)  # Without a fit, nothing else says which columns an array holds.
    elif fitted is not None and given is not None:
        if not np.array_equal(fitted, given):
            unseen = _listed("Feature names unseen at fit time", set(given) - set(fitted))
            missing = _listed(
                "Feature names seen at fit time, yet now missing", set(fitted) - set(given)
            )
            raise ValueError(
                "The feature names should match those that were passed during fit.\n"
                + (
                    unseen + missing
                    or "Feature names must be in the same order as they were in fit.\n"
                )
            )
    elif warns and given is not None:
        warn(f"X has feature names, but {name} was fitted without feature names")
    elif warns and fitted is not None:
        warn(f"X does not have valid feature names, but {name} was fitted with feature names")
    if n_features is not None and data.n_features != n_features:
        if data.is_vector:
            raise reshape_error("1D")
        raise ValueError(
            f"X has {data.n_features} features, but {name} is expecting {n_features} features "
            "as input."
        )


def wants_frame(scaler: Any, config: dict[str, Any]) -> bool:
    """Whether `set_output` or the global configuration asks for a frame."""
    own = scaler.__dict__.get("_sklearn_output_config", {})
    return bool(own.get("transform", config["transform_output"]) != "default")


def in_container(scaler: Any, result: Any, data: Data) -> Any:
    """The result of a transform, in the container that `set_output` asks for."""
    if (lazy := data.lazy_frame(result, scaler.get_feature_names_out)) is not None:
        return lazy
    if data.frame_columns is None:
        if isinstance(data, Dense):
            if data.array.ndim > 2 or data.axis != 1:
                raise ValueError(
                    "A frame holds 2-D data with the features in its columns. For this "
                    "channel_axis, use set_output(transform='default')."
                )
            result = host_array(result)
        return _wrap_data_with_container("transform", result, data.original, scaler)
    # scikit-learn would label the columns by position, and these were matched by name.
    frame = nw.from_native(result, eager_only=True)
    pandas = _get_output_config("transform", scaler)["dense"] == "pandas"
    return frame.to_pandas() if pandas else frame.to_polars()
