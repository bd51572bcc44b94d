"""Plain CuPy, taking the steps that cuML 26.10 takes; and scikit-learn's Array API dispatch."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import cupy as cp
import numpy as np
import sklearn
from cupyx.scipy.special import ndtri
from scipy import optimize, stats
from sklearn import preprocessing

from bench.data import Input
from bench.peers.formula import FormulaScaler, no_statistics
from bench.scalers import NORMAL_TAIL, QUANTILE_LEVELS, construct


def _checked(X: Any) -> Any:
    if cp.isinf(X).any():
        raise ValueError("Input contains infinity.")
    return X


def _affine(X: Any, center: Any, scale: Any) -> Any:
    X -= center
    X /= scale
    return X


def _moments(X: Any) -> tuple[Any, Any]:
    counts = len(X) - cp.isnan(X).sum(axis=0)
    return cp.nansum(X, axis=0) / counts, cp.sqrt(cp.nanvar(X, axis=0))


def _range(X: Any) -> tuple[Any, Any]:
    lowest = cp.nanmin(X, axis=0)
    return lowest, cp.nanmax(X, axis=0) - lowest


def _quartiles(X: Any) -> tuple[Any, Any]:
    ordered = cp.sort(X, axis=0)
    quartiles = cp.stack([cp.percentile(column, (25, 75)) for column in X.T])
    median = (ordered[(len(X) - 1) // 2] + ordered[len(X) // 2]) / 2
    return median, quartiles[:, 1] - quartiles[:, 0]


def _normalize(X: Any) -> Any:
    X /= cp.sqrt((X * X).sum(axis=1, keepdims=True))
    return X


def _box_cox(x: Any, power: float) -> Any:
    return (x**power - 1) / power


def _box_cox_lambda(x: Any) -> float:
    return float(stats.boxcox(x.get())[1])


def _yeo_johnson(x: Any, power: float) -> Any:
    z, positive = cp.empty_like(x), x >= 0
    z[positive] = _box_cox(x[positive] + 1, power)
    z[~positive] = -_box_cox(1 - x[~positive], 2 - power)
    return z


def _yeo_johnson_lambda(x: Any) -> float:
    def loss(power: float) -> float:
        variance = _yeo_johnson(x, float(power)).var()
        return float(cp.log(variance) / 2 - power * (cp.sign(x) * cp.log1p(abs(x))).mean())

    # The bracket avoids 0 and 2, where the formula divides by zero.
    return float(optimize.brent(loss, brack=(-1.9, 1.9)))


def _power(curve: Callable[[Any, float], Any], search: Callable[[Any], float]) -> tuple[Any, Any]:
    def curves(X: Any, powers: list[float]) -> Any:
        return cp.stack([curve(x, power) for x, power in zip(X.T, powers, strict=True)], axis=1)

    def statistics(X: Any) -> tuple[Any, ...]:
        powers = [search(column) for column in X.T]
        return powers, *_moments(curves(X, powers))

    return statistics, lambda X, powers, *moments: _affine(curves(X, powers), *moments)


def _quantiles(X: Any) -> tuple[Any, Any]:
    levels = np.linspace(0, 1, min(QUANTILE_LEVELS, len(X)))
    tables = [np.nanpercentile(column.get(), 100 * levels) for column in X.T]
    return cp.asarray(np.array(tables)), cp.asarray(levels)


def _ranks(X: Any, tables: Any, levels: Any) -> Any:
    for column, table in zip(X.T, tables, strict=True):
        x = cp.ascontiguousarray(column)
        column[:] = (cp.interp(x, table, levels) - cp.interp(-x, -table[::-1], -levels[::-1])) / 2
    return X


def _normal_scores(X: Any, tables: Any, levels: Any) -> Any:
    return ndtri(_ranks(X, tables, levels).clip(NORMAL_TAIL, 1 - NORMAL_TAIL))


_RECIPES: dict[str, tuple[Any, Any]] = {
    "standard": (_moments, _affine),
    "min-max": (_range, _affine),
    "max-abs": (lambda X: (cp.nanmax(abs(X), axis=0),), lambda X, top: cp.divide(X, top, out=X)),
    "normalizer": (no_statistics, _normalize),
    "robust": (_quartiles, _affine),
    "box-cox": _power(_box_cox, _box_cox_lambda),
    "yeo-johnson": _power(_yeo_johnson, _yeo_johnson_lambda),
    "quantile": (_quantiles, _ranks),
    "quantile-normal": (_quantiles, _normal_scores),
}


def plain(scaler: str, source: Input) -> Any:
    statistics, formula = _RECIPES[scaler]
    return FormulaScaler(
        lambda X: statistics(_checked(X)),
        lambda X, *fitted: formula(_checked(X.copy(order="K")), *fitted),
    )


def _dispatched(method: Callable[[Any], Any], X: Any) -> Any:
    # Set for the whole run, the variable would change SciPy's speed for the other peers.
    with (
        mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"),
        sklearn.config_context(array_api_dispatch=True),
    ):
        return method(X)


def array_api(scaler: str, source: Input) -> Any:
    estimator = construct(preprocessing, scaler)
    return FormulaScaler(
        lambda X: (_dispatched(estimator.fit, X),),
        lambda X, fitted: _dispatched(fitted.transform, X),
    )
