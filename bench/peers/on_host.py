"""scikit-learn, with SciPy for the MAD that it lacks; Polars expressions; dask-ml."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy import stats
from sklearn import preprocessing

from bench.data import Input
from bench.peers.formula import FormulaScaler, no_statistics, shift_and_divide
from bench.scalers import construct

_EXPRESSIONS = {
    "standard": lambda x: (x - x.mean()) / x.std(ddof=0),
    "min-max": lambda x: (x - x.min()) / (x.max() - x.min()),
    "robust": lambda x: (
        (x - x.median()) / (x.quantile(0.75, "linear") - x.quantile(0.25, "linear"))
    ),
}


def _median_and_mad(X: Any, has_nan: bool) -> tuple[Any, Any]:
    median = np.nanmedian if has_nan else np.median
    policy = "omit" if has_nan else "propagate"
    return median(X, axis=0), stats.median_abs_deviation(X, nan_policy=policy)


def scikit_learn(scaler: str, source: Input) -> Any:
    if scaler == "log":
        return preprocessing.FunctionTransformer(np.log1p, np.expm1, check_inverse=False)
    if scaler == "mad":
        statistics = partial(_median_and_mad, has_nan=source.kind == "nan")
        return FormulaScaler(statistics, shift_and_divide, lambda Z, center, mad: Z * mad + center)
    return construct(preprocessing, scaler)


def polars(scaler: str, source: Input) -> Any:
    expression = _EXPRESSIONS[scaler](import_module("polars").all())
    return FormulaScaler(no_statistics, lambda frame: frame.select(expression))


def dask_ml(scaler: str, source: Input) -> Any:
    return construct(import_module("dask_ml.preprocessing"), scaler)
