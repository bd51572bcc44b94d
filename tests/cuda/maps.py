"""One of each kind of map, with parameters that differ from column to column."""

import numpy as np

from gpuscale.maps import Affine, Asinh, Log, Power, Quantile, UnitNorm


def _spread(features, low, high):
    return np.random.default_rng(features).uniform(low, high, features)


def _affine(features, **options):
    return Affine(_spread(features, -3, 3), _spread(features, 0.5, 4), **options)


def _power(features, sides):
    def per_side(low, high):
        return _spread(sides * features, low, high).reshape(sides, features)

    rate = per_side(-0.5, 2)
    rate[:, ::5] = 0  # the logarithm, a branch of its own
    if sides == 1:
        offset = _spread(features, 0, 2)
        return Power(offset, per_side(0.5, 3), rate, per_side(0.5, 2), per_side(-1, 1))
    # About zero, the two sides meet.
    at_zero, gain = _spread(features, -1, 1), per_side(0.5, 2) * [[1], [-1]]
    bias = np.array([at_zero, at_zero])
    return Power(np.ones(features), np.zeros_like(rate), rate, gain, bias, at_zero=at_zero)


def quantile(features, levels=33, normal=False):
    """Whole numbers recur in the table and in `values_for`, so both meet ties."""
    knots = np.random.default_rng(features).normal(0, 2, (levels, features))
    knots[::3] = knots[::3].round()
    knots[:, 3::7] = np.nan
    knots[:, 5::7] = 1.0
    return Quantile(np.sort(knots, axis=0), normal)


MAPS = {
    "affine": _affine,
    "clipped": lambda features: _affine(features, span=2.0, bias=-1.0, clip=(-1.0, 1.0)),
    "log": lambda features: Log(_spread(features, 0, 2), 1 / np.log(10)),
    "box-cox": lambda features: _power(features, 1),
    "yeo-johnson": lambda features: _power(features, 2),
    "asinh": lambda features: Asinh(_spread(features, 0.5, 150)),
    "soft": lambda features: _affine(features, soft_clip=2.5),
    "uniform": quantile,
    "normal": lambda features: quantile(features, normal=True),
    "l1": lambda _: UnitNorm("l1"),
    "l2": lambda _: UnitNorm("l2"),
    "max": lambda _: UnitNorm("max"),
}
NORMS = ["l1", "l2", "max"]
INVERTIBLE = [name for name in MAPS if name not in NORMS]


def values_for(map, rows, features, dtype=np.float32):
    """A table inside the map's domain, with ties, and with NaN or else rows of zeros."""
    random = np.random.default_rng([rows, features])
    X = random.normal(0, 3, (rows, features))
    X[::3] = X[::3].round()
    if map.inverse:
        X = np.clip(X / 5, -1, 1) * (0.5 if isinstance(map, Power) else 2)
    elif isinstance(map, Log) or (isinstance(map, Power) and map.sides == 1):
        X = np.abs(X) + 1
    if np.dtype(dtype).kind in "iub":
        return np.abs(X).astype(dtype)
    if isinstance(map, UnitNorm):
        X[1::7] = 0
    else:
        X[random.random(X.shape) < 0.05] = np.nan
    return X.astype(dtype)
