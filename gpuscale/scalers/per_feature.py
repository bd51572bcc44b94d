"""Parameters that are one number for all features, or one for each."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from gpuscale.inputs.readers import host_array
from gpuscale.private_apis import InvalidParameterError
from gpuscale.scalers.stored import Range
from gpuscale.typing import Floats

PER_FEATURE = [Real, "array-like"]


def require_numbers(scaler: Any, name: str, allowed: Range) -> None:
    given = getattr(scaler, name)
    try:
        values = None if isinstance(given, bool | Mapping) else host_array(given)
    except (TypeError, ValueError):
        values = None
    if values is None or values.ndim > 1 or not allowed.holds(values).all():
        raise InvalidParameterError(
            f"The {name!r} parameter of {type(scaler).__name__} must be a {allowed.words} number, "
            f"or one for each feature. Got {given!r:.200} instead."
        )


def one_for_each(scaler: Any, name: str, features: int) -> Floats:
    given = getattr(scaler, name)
    values = host_array(given)
    if np.ndim(given) and len(values) != features:
        raise ValueError(f"{name} has {len(values)} entries, but X has {features} features.")
    return np.full(features, values, np.float64)


def require_same_order(scaler: Any, name: str, features: np.ndarray | None) -> None:
    """The numbers are taken by position, which a series labelled in another order contradicts."""
    labels = list(getattr(getattr(scaler, name), "keys", list)())
    if features is not None and set(labels) & set(features) and labels != list(features):
        raise ValueError(
            f"{name} is labelled {labels!r:.200}, but the features are {list(features)!r:.200}. "
            "Put it in their order."
        )
