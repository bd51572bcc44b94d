"""Every scaler, for tests through the public interface."""

from functools import partial

import numpy as np

import gpuscale as gs
from tests.cuda.parity import assert_within

SCALERS = {
    "standard": gs.StandardScaler,
    "min-max": gs.MinMaxScaler,
    "max-abs": gs.MaxAbsScaler,
    "normalizer": gs.Normalizer,
    "log": gs.LogTransformer,
    "robust": gs.RobustScaler,
    "mad": gs.MADScaler,
    "box-cox": partial(gs.PowerTransformer, method="box-cox"),
    "yeo-johnson": gs.PowerTransformer,
    "quantile": gs.QuantileTransformer,
}


def positive(rows, features, order="C"):
    """Skewed float32 that every scaler takes."""
    X = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return np.asarray(np.exp(X / 2), order=order)


def assert_agrees(Z, expected):
    """Each side may be off by the widest float32 tolerance, that of power and quantile."""
    assert_within(Z.get(), expected, 2e-5 * np.maximum(1, np.abs(expected)))
