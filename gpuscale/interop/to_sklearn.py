"""Handing a fit over to scikit-learn's own class."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn import preprocessing

from gpuscale.maps.power_quick import SIGNS
from gpuscale.private_apis import OUTPUT_CONFIG, POWER_SCALER
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.mad import MADScaler
from gpuscale.scalers.power import PowerTransformer
from gpuscale.stats.power.sides import log_of, rise
from gpuscale.typing import Floats

_OWN_ATTRIBUTES = ("backend_", "offset_")
_LARGEST_ERROR = 1e-6
"""Of scikit-learn's standardised power transform, in standard deviations."""


def to_sklearn(scaler: Any, left_to_caller: tuple[str, ...] = ()) -> Any:
    """The caller may answer for some options itself, which are then not refused."""
    kind = _counterpart(scaler)
    accepted, parameters = inspect.signature(kind).parameters, scaler.get_params(deep=False)
    refuse_options(scaler, (*accepted, *left_to_caller))
    shared = {name: parameters[name] for name in accepted.keys() & parameters.keys()}
    theirs = kind(**copy.deepcopy(shared))
    for name, value in vars(scaler).items():
        if name in scaler._map_attributes and name != "references_" and value is not None:
            value = scaler._vector(name)
            if np.isinf(value).any():
                raise _refusal(scaler, f"cannot hold a {name} beyond float64")
        if (name.endswith("_") and name not in _OWN_ATTRIBUTES) or name == OUTPUT_CONFIG:
            setattr(theirs, name, copy.deepcopy(value))
    if width := scaler._width():
        theirs.n_features_in_ = width
    if isinstance(scaler, PowerTransformer):
        _hand_over_curve(scaler, theirs)
    return theirs


def refuse_options(scaler: Transformer, honoured: tuple[str, ...]) -> None:
    """Raise for what changes the transform and would be lost, or if there is no fit to convert."""
    scaler._map()
    if type(scaler).transform is not Transformer.transform:
        raise _refusal(scaler, "cannot run the transform of a subclass")
    for option in ("clip", "soft_clip", "columns", "channel_axis"):
        if option not in honoured and getattr(scaler, option, None) is not None:
            raise _refusal(scaler, f"has no '{option}' parameter")


def _counterpart(scaler: Transformer) -> Any:
    if isinstance(scaler, MADScaler):
        return preprocessing.RobustScaler
    for kind in type(scaler).__mro__:
        if kind.__name__ in preprocessing.__all__:
            return getattr(preprocessing, kind.__name__)
    raise _refusal(scaler, "has no such class")


def _refusal(scaler: Transformer, reason: str) -> ValueError:
    return ValueError(
        f"Cannot convert this {type(scaler).__name__}: scikit-learn {reason}. "
        "save() and to_torch() keep every option."
    )


def _hand_over_curve(scaler: PowerTransformer, theirs: Any) -> None:
    if scaler.method == "box-cox" and np.any(getattr(scaler, "offset_", 0)):
        raise _refusal(scaler, "has no 'offset' parameter")
    if scaler.standardize:
        mean, std = _mean_and_deviation(scaler)
        inner = preprocessing.StandardScaler(copy=False).set_output(transform="default")
        vars(inner).update(mean_=mean, scale_=std, var_=std * std, n_features_in_=len(std))
        setattr(theirs, POWER_SCALER, inner)


def _mean_and_deviation(scaler: PowerTransformer) -> tuple[Floats, Floats]:
    """Of the textbook transform. A standardised curve has them folded into its gain and bias."""
    curve: Any = scaler._map()
    signs, lambdas = SIGNS[: curve.sides], scaler._vector("lambdas_")
    with np.errstate(all="ignore"):
        logs = log_of(curve.anchor, curve.offset, curve.offset_low)
        stds = signs * np.exp(curve.rate * logs) / curve.gain
        means = signs * rise(curve.rate, logs) - curve.bias * stds
        # Both sides give the same two numbers, but one without data holds them less precisely.
        side = abs(curve.anchor).argmax(axis=0), np.arange(len(lambdas))
        mean, std = means[side], stds[side]
        error = np.finfo(np.float64).eps * abs(mean) / std
        lost = ((error > _LARGEST_ERROR) & (lambdas != 1)) | np.isinf(std * std) | (std == 0)
    if lost.any():
        raise _refusal(
            scaler,
            f"applies standardize=True after the power, which at the lambda of column "
            f"{lost.argmax()}, {lambdas[lost][0]:.3g}, overflows or merges its values",
        )
    return mean, std
