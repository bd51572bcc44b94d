"""Version 1 of the file format, as docs/file-format.md describes it.

Names and meanings in the file are fixed for good. When a scaler's attributes change, only the
way from these fields to them does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gpuscale.maps import Power
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.log import LogTransformer
from gpuscale.scalers.mad import MADScaler
from gpuscale.scalers.maxabs import MaxAbsScaler
from gpuscale.scalers.minmax import MinMaxScaler
from gpuscale.scalers.normalizer import Normalizer
from gpuscale.scalers.power import PowerTransformer
from gpuscale.scalers.quantile import QuantileTransformer
from gpuscale.scalers.robust import RobustScaler
from gpuscale.scalers.standard import StandardScaler
from gpuscale.scalers.stored import (
    ANY,
    FINITE,
    LOCATION,
    POSITIVE,
    SAMPLES_SEEN,
    SCALE,
    SIZE,
    Field,
    Switch,
)
from gpuscale.summaries import Moments

Values: TypeAlias = dict[str, Any]

COMMON_PARAMETERS = ("copy", "device", "channel_axis", "columns")
PAIR_PARAMETERS = ("feature_range", "quantile_range")


@dataclass(frozen=True)
class Schema:
    scaler: type[Transformer]
    parameters: tuple[str, ...]
    fields: Mapping[str, Field] = field(default_factory=dict)
    extract: Callable[[Any], Values] = lambda scaler: {}
    """Gives the fields that have no attribute."""
    restore: Callable[[Any, Values], None] = lambda scaler, values: None
    """Checks the fields against each other, and sets what follows from them."""


def _require(holds: Any, rule: str) -> None:
    if not np.all(holds):
        raise ValueError(rule)


def _restore_range(scaler: MinMaxScaler, values: Values) -> None:
    low, high = values["data_min"], values["data_max"]
    _require((low is None) == (high is None), "'data_min' and 'data_max' must come together")
    if low is not None:
        _require(~(low > high), "'data_min' must not be above 'data_max'")
        scaler.data_range_ = high - low


def _extract_moments(scaler: StandardScaler) -> Values:
    if scaler._moments is None or getattr(scaler, "mean_", None) is None:
        return {}
    return {"mean_low": scaler._mean_low(scaler._vector("mean_")), "std": scaler._moments.std}


def _restore_moments(scaler: StandardScaler, values: Values) -> None:
    scaler.__dict__.update(mean_=values["mean"], var_=values["variance"], scale_=values["scale"])
    parts = [values[name] for name in ("samples_seen", "mean", "mean_low", "std")]
    if all(part is not None for part in parts):
        count, mean, low, std = parts
        _require(~(abs(low) > np.spacing(abs(mean))), "'mean_low' must be a mere rounding error")
        scaler._moments = Moments(np.full(len(mean), count, np.float64), mean.copy(), low, std)


def _restore_centered(scaler: Any, values: Values) -> None:
    scale, quartiles = values["scale"], values.get("quartiles")
    scaler.__dict__.update(center_=values["center"], scale_=scale)
    if scale is not None and values["quarter_scale"] is None:
        _require(~np.isinf(scale), "an infinite 'scale' needs a 'quarter_scale'")
    if quartiles is not None:
        _require(len(quartiles) == 2, "'quartiles' must have two rows")
        _require(~(quartiles[0] > quartiles[1]), "'quartiles' must ascend")


def _restore_quantiles(scaler: QuantileTransformer, values: Values) -> None:
    table = values["quantiles"]
    ordered = (table[1:] >= table[:-1]).all(axis=0) | np.isnan(table).all(axis=0)
    _require(ordered, "each column of 'quantiles' must ascend, or be all NaN")
    scaler.__dict__.update(n_quantiles_=len(table), references_=np.linspace(0, 1, len(table)))


_CURVE_VECTORS = ("offset", "offset_low", "at_zero")
_CURVE_TABLES = ("anchor", "anchor_low", "rate", "gain", "bias")
_CURVE = _CURVE_VECTORS + _CURVE_TABLES


def _extract_curve(scaler: PowerTransformer) -> Values:
    curve = scaler._curve
    if curve is None:
        return {}
    shapes = dict.fromkeys(_CURVE_VECTORS, curve.offset.shape)
    arrays = {
        f"curve_{name}": np.full(shapes.get(name, curve.rate.shape), getattr(curve, name), float)
        for name in _CURVE
    }
    return {**arrays, "curve_needs_float64": bool(curve.steep)}


def _restore_curve(scaler: PowerTransformer, values: Values) -> None:
    parts = {name: values[f"curve_{name}"] for name in _CURVE}
    if all(part is not None for part in parts.values()):
        sides = 1 if scaler.method == "box-cox" else 2
        rule = f"the curve of {scaler.method} must have {sides} row(s)"
        _require([len(parts[name]) == sides for name in _CURVE_TABLES], rule)
        scaler._curve = Power(**parts, steep=bool(values["curve_needs_float64"]))


_SAMPLES_SEEN = {"samples_seen": SAMPLES_SEEN}
_OFFSETS = {"offset": Field("offset_", FINITE, True), "offset_low": Field("_offset_low", FINITE)}
_CENTERED_PARAMETERS = ("with_centering", "with_scaling", "unit_variance")
_CENTERED = {
    "center": Field("center_", LOCATION, "with_centering"),
    "scale": Field("scale_", POSITIVE, "with_scaling", nan_only_with="center"),
    "quarter_scale": Field("_shrunk_scale", SCALE),
}

SCHEMAS = {
    "MinMaxScaler": Schema(
        MinMaxScaler,
        ("feature_range", "clip"),
        {
            **_SAMPLES_SEEN,
            "data_min": Field("data_min_", LOCATION, nan_only_with="data_max"),
            "data_max": Field("data_max_", LOCATION, nan_only_with="data_min"),
            "scale": Field("scale_", POSITIVE, True, nan_only_with="data_min"),
            "min": Field("min_", ANY, True),
        },
        restore=_restore_range,
    ),
    "MaxAbsScaler": Schema(
        MaxAbsScaler,
        ("clip",),
        {
            **_SAMPLES_SEEN,
            "max_abs": Field("max_abs_", SIZE),
            "scale": Field("scale_", SCALE, True, nan_only_with="max_abs"),
        },
    ),
    "StandardScaler": Schema(
        StandardScaler,
        ("with_mean", "with_std", "ddof"),
        {
            **_SAMPLES_SEEN,
            "mean": Field("mean_", LOCATION, "with_mean", nan_only_with="variance"),
            "mean_low": Field(None, LOCATION, nan_only_with="mean"),
            "std": Field(None, SIZE),
            "variance": Field("var_", SIZE),
            "scale": Field("scale_", SCALE, "with_std", nan_only_with="variance"),
        },
        _extract_moments,
        _restore_moments,
    ),
    "RobustScaler": Schema(
        RobustScaler,
        (*_CENTERED_PARAMETERS, "quantile_range", "center"),
        {**_CENTERED, "quartiles": Field("_quartiles", LOCATION, is_table=True)},
        restore=_restore_centered,
    ),
    "MADScaler": Schema(MADScaler, _CENTERED_PARAMETERS, _CENTERED, restore=_restore_centered),
    "Normalizer": Schema(Normalizer, ("norm",)),
    "LogTransformer": Schema(LogTransformer, ("offset", "base"), _OFFSETS),
    "PowerTransformer": Schema(
        PowerTransformer,
        ("method", "standardize", "lambdas", "offset"),
        {
            "lambdas": Field("lambdas_", FINITE, True),
            **_OFFSETS,
            "largest_log": Field("_largest_log", SIZE),
            **{
                f"curve_{name}": Field(None, LOCATION, "standardize", name in _CURVE_TABLES)
                for name in _CURVE
            },
            "curve_needs_float64": Switch(None, ANY, "standardize"),
        },
        _extract_curve,
        _restore_curve,
    ),
    "QuantileTransformer": Schema(
        QuantileTransformer,
        (
            "n_quantiles",
            "output_distribution",
            "ignore_implicit_zeros",
            "subsample",
            "random_state",
        ),
        {"quantiles": Field("quantiles_", LOCATION, True, is_table=True)},
        restore=_restore_quantiles,
    ),
}
