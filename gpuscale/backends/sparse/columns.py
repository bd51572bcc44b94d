"""Statistics of sparse columns: the stored values as padded rows, the zeros by their number."""

from typing import Any

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.floats import two_sum
from gpuscale.summaries import Moments
from gpuscale.typing import Array


def padded_moments(xp: Any, values: Array, weights: Array) -> Moments:
    """Moments of each row of float64 values. NaN and padding must have a weight of zero."""
    values = xp.where(weights > 0, values, 0.0)
    count = weights.sum(axis=1)
    shares = weights / count[:, None]
    # In units of a power of two near the largest value, squares neither overflow nor vanish.
    exponent = xp.frexp(abs(values).max(axis=1))[1]
    values = xp.ldexp(values, -exponent[:, None])
    mean = (shares * values).sum(axis=1)
    values -= mean[:, None]
    low = (shares * values).sum(axis=1)
    values -= low[:, None]
    std = xp.sqrt((shares * values * values).sum(axis=1))
    mean, low, std = np.ldexp(move(xp.stack([mean, low, std]), None), move(exponent, None))
    return Moments(move(count, None), *two_sum(mean, low), std)


def summable_parts(xp: Any, weights: Array) -> Array:
    """Weights as three rows: a part whose sums are exact, the rest, and 1 where they are positive.

    The weight of a column's zeros is the total less that of its stored rows. Taken in parts, that
    difference does not cancel, and it is exactly zero for a column that stores every row.
    """
    grid = 2.0 ** np.ceil(np.log2(float(weights.sum())))
    coarse = (weights + grid) - grid
    return xp.stack([coarse, weights - coarse, (weights > 0).astype(np.float64)])
