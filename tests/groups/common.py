"""Ragged panels, and what fitting each group alone gives."""

import warnings

import numpy as np
from sklearn.base import clone

import gpuscale as gs

SCALERS = {
    "standard": gs.StandardScaler(),
    "standard, clipped": gs.StandardScaler(clip=1.5),
    "min-max": gs.MinMaxScaler((-1, 3)),
    "stretch": gs.MinMaxScaler(quantile_range=(5, 95), clip=True),
    "max-abs": gs.MaxAbsScaler(),
    "robust": gs.RobustScaler(soft_clip=4),
    "mad": gs.MADScaler(),
    "log": gs.LogTransformer(offset="auto"),
    "asinh": gs.AsinhTransformer([1, 5, 150]),
    "box-cox": gs.PowerTransformer("box-cox", offset="auto"),
    "yeo-johnson": gs.PowerTransformer(),
    "given lambdas": gs.PowerTransformer(lambdas=[0.5, 1, 0], standardize=False),
    "quantile": gs.QuantileTransformer(n_quantiles=20),
    "normal scores": gs.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
    "averaged": gs.QuantileTransformer(n_quantiles=9, method="averaged_inverted_cdf"),
}
LENGTHS = (1, 7, 2, 300, 7, 19, 20, 21, 3, 70, 90, 1)


def panel(lengths=LENGTHS, seed=0, shuffled=True):
    """A positive, a signed and a tied column, with gaps. One group has a column of NaN alone."""
    rng = np.random.default_rng(seed)
    keys = np.repeat(np.arange(len(lengths)) * 3 + 10, lengths)
    noise = rng.normal(size=(len(keys), 3))
    X = np.c_[np.exp(noise[:, 0]) * keys, noise[:, 1] * 3 + keys % 4, noise[:, 2].round()]
    X[rng.random(len(X)) < 0.1, 1] = np.nan
    X[keys == 13, 2] = np.nan
    order = rng.permutation(len(X)) if shuffled else slice(None)
    return X[order], keys[order]


def fitted_alone(scaler, X):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "n_quantiles")
        return clone(scaler).set_params(device="cpu").fit(X)


def one_by_one(scaler, X, keys, new=None, method="transform"):
    new = X if new is None else new
    out = np.empty_like(new)
    for key in np.unique(keys):
        rows = keys == key
        out[rows] = getattr(fitted_alone(scaler, X[rows]), method)(new[rows])
    return out


def tolerance(scaler, dtype=np.float64):
    """Two searches for lambda each stop within their own tolerance."""
    if dtype == np.float32:
        return {"rtol": 2e-5, "atol": 2e-5}
    bound = 1e-6 if isinstance(scaler, gs.PowerTransformer) else 1e-11
    return {"rtol": bound, "atol": bound}
