"""Taking over a fitted scikit-learn scaler."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

import gpuscale
from gpuscale.inputs.readers import host_array
from gpuscale.private_apis import METADATA_REQUEST, OUTPUT_CONFIG, POWER_SCALER
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.power import PowerTransformer
from gpuscale.stats.power.curves import unstandardized

_CLASSES = (
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.Normalizer,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
)
_COPIED = ("n_features_in_", "feature_names_in_", OUTPUT_CONFIG, METADATA_REQUEST)
_LARGEST_LOG = float(np.log(np.finfo(np.float32).max))
"""scikit-learn does not keep the training range, so float32 input may reach anywhere."""


def from_sklearn(fitted: Any) -> Transformer:
    """Make the gpuscale counterpart of a fitted scikit-learn scaler, without the data.

    Parameters
    ----------
    fitted : scikit-learn scaler
        A fitted MinMaxScaler, MaxAbsScaler, StandardScaler, RobustScaler, Normalizer,
        PowerTransformer or QuantileTransformer. It is neither changed nor referred to.

    Returns
    -------
    A scaler with the same parameters, statistics, feature names and `set_output` setting.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> from gpuscale import from_sklearn
    >>> from_sklearn(StandardScaler().fit([[8], [12]])).transform([[14]])
    array([[2.]])
    """
    if type(fitted) not in _CLASSES:
        raise TypeError(
            f"from_sklearn takes scikit-learn's {', '.join(c.__name__ for c in _CLASSES)}, "
            f"and no subclass. Got {type(fitted).__module__}.{type(fitted).__name__}."
        )
    check_is_fitted(fitted)
    kind: type[Transformer] = getattr(gpuscale, type(fitted).__name__)
    scaler = kind(**_parameters_of(fitted))
    for name, value in vars(fitted).items():
        if name in _COPIED:
            setattr(scaler, name, copy.deepcopy(value, {id(fitted): scaler}))
        elif name == "n_samples_seen_":
            count = np.array(value.tolist() if hasattr(value, "tolist") else value)
            setattr(scaler, name, count[()])
        elif name == "quantiles_":
            # Rounding can leave scikit-learn's quantiles a last bit out of order.
            setattr(scaler, name, np.maximum.accumulate(_floats(value)))
        elif name.endswith("_"):
            setattr(scaler, name, None if value is None else _floats(value))
    scaler.backend_ = "cpu"
    if width := scaler._width():
        scaler.n_features_in_ = width
    elif scaler.__sklearn_tags__().requires_fit:
        raise ValueError(f"This {kind.__name__} has no statistics or width: set n_features_in_.")
    if "quantiles_" in vars(scaler):
        scaler.__dict__["n_quantiles_"] = len(fitted.quantiles_)
    if isinstance(scaler, PowerTransformer):
        _adopt_curve(scaler, fitted)
    return scaler


def _parameters_of(fitted: Any) -> dict[str, Any]:
    """An old release's pickle lacks the later parameters, whose defaults do what it did."""
    parameters = {}
    for name, declared in inspect.signature(type(fitted)).parameters.items():
        value = copy.deepcopy(getattr(fitted, name, declared.default))
        # Old releases checked no types, so they took 0 and 1 for switches and arrays for pairs.
        kind = type(declared.default)
        parameters[name] = kind(value) if kind in (bool, tuple) else value
    # The release that gave quantiles their weights also changed their definition.
    if "n_quantiles" in parameters and has_fit_parameter(fitted, "sample_weight"):
        parameters["method"] = "averaged_inverted_cdf"
    return parameters


def _floats(value: Any) -> np.ndarray:
    return np.array(host_array(value), np.float64)


def _adopt_curve(scaler: PowerTransformer, fitted: Any) -> None:
    lambdas = scaler._vector("lambdas_")
    zeros = np.zeros_like(lambdas)
    scaler.__dict__.update(offset_=zeros.copy(), _largest_log=zeros + _LARGEST_LOG)
    if scaler.standardize:
        sides = 1 if scaler.method == "box-cox" else 2
        curve = unstandardized(lambdas, sides, zeros + (sides - 1), zeros)
        inner = getattr(fitted, POWER_SCALER)
        mean, std = _floats(inner.mean_), _floats(inner.scale_)
        # The mean can be many deviations from zero, so that only float64 keeps the difference.
        gain, bias = curve.gain / std, (curve.bias - mean) / std
        scaler._curve = replace(curve, gain=gain, bias=bias, at_zero=-mean / std, steep=True)
