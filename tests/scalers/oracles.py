"""Each scaler's formula in exact arithmetic on the values as stored, one column at a time."""

from fractions import Fraction

import mpmath
import numpy as np

import gpuscale as gs

TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6, "float64": 1e-12}
real = mpmath.mp.clone()
real.dps = 60


def column(values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


def percentile(values, percent):
    ordered = sorted(values)
    below, way = divmod(Fraction(percent, 100) * (len(ordered) - 1), 1)
    return ordered[below] + (way and way * (ordered[below + 1] - ordered[below]))


def standard(values):
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / len(values)
    fraction, exponent = real.sqrt(real.mpf(variance.numerator) / variance.denominator).man_exp
    return mean, fraction * Fraction(2) ** exponent


def minmax(values):
    return min(values), max(values) - min(values)


def maxabs(values):
    return 0, max(map(abs, values))


def robust(values):
    return percentile(values, 50), percentile(values, 75) - percentile(values, 25)


def mad(values):
    median = percentile(values, 50)
    return median, percentile([abs(value - median) for value in values], 50)


AFFINE = {
    gs.StandardScaler: standard,
    gs.MinMaxScaler: minmax,
    gs.MaxAbsScaler: maxabs,
    gs.RobustScaler: robust,
    gs.MADScaler: mad,
}
INCREMENTAL = [gs.StandardScaler, gs.MinMaxScaler, gs.MaxAbsScaler]
COLUMNWISE = [
    *AFFINE,
    gs.LogTransformer,
    gs.AsinhTransformer,
    gs.PowerTransformer,
    gs.QuantileTransformer,
]
EVERY = [*COLUMNWISE, gs.Normalizer]


def make(kind, **params):
    """A scaler that suits a few rows."""
    return kind(**({"n_quantiles": 3} if kind is gs.QuantileTransformer else {}) | params)


def truth(kind, X, fitted_on=None):
    """What an affine scaler gives for X."""
    result = np.full(X.shape, np.nan)
    for j, seen in enumerate((X if fitted_on is None else fitted_on).T.tolist()):
        if values := [Fraction(value) for value in seen if value == value]:
            center, scale = AFFINE[kind](values)
            for i, value in enumerate(X[:, j].tolist()):
                if value == value:
                    result[i, j] = (Fraction(value) - center) / (scale or 1)
    return result


def unit_rows(X, norm):
    order = {"l1": 1, "l2": 2, "max": real.inf}[norm]
    return [[float(x / (real.norm(row, order) or 1)) for x in row] for row in X.tolist()]


def assert_close(got, want, tolerance=None):
    """The contract's measure: an error of at most tolerance * max(1, |truth|)."""
    got = got.get() if hasattr(got, "__cuda_array_interface__") else np.asarray(got)
    tolerance = tolerance or TOLERANCE[got.dtype.name]
    want = np.asarray(want, np.float64).reshape(got.shape)
    size = np.fmax(1, abs(want))
    np.testing.assert_allclose(got.astype(np.float64) / size, want / size, rtol=0, atol=tolerance)


def skewed(rows=40, features=3, dtype=np.float64, seed=0):
    """Positive columns of different sizes."""
    values = np.random.default_rng(seed).lognormal(size=(rows, features))
    return (values * np.arange(1, features + 1)).astype(dtype)
