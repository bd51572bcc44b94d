"""Telling a column's spread from rounding noise, which would blow up every later value.

`epsilon` is the machine epsilon of the dtype that a column was stored in.
"""

import numpy as np

from gpuscale.scalers.stored import SCALE, OneOrEach
from gpuscale.typing import Floats

EPSILON_32, EPSILON_64 = (float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64))
EPSILON = OneOrEach("_epsilon", SCALE)
"""For `partial_fit`, which judges by the coarsest dtype of all the batches."""


def coarser(epsilon: Floats | float, other: Floats | float) -> Floats | float:
    """A Python float where both are, since NumPy's scalars are slow to compute with."""
    if isinstance(epsilon, float) and isinstance(other, float):
        return max(epsilon, other)
    return np.maximum(epsilon, other)


def _noise(epsilon: Floats | float) -> Floats | float:
    """Ten roundings, as in scikit-learn. In a half type that is up to 8% of a value, so four."""
    return epsilon * (4 + 6 * (epsilon <= EPSILON_32))


def is_constant(
    spread: Floats, size: Floats, epsilon: Floats | float = EPSILON_64, share: float = 1.0
) -> np.ndarray:
    """Where a range, or a spread that is some `share` of it, is a few roundings of this size.

    Above a size of 1 the bound stops growing, since float32 coordinates and timestamps have real
    spread in their last bits. Only the rounding of the float64 statistics is noise at any size.
    """
    bound = np.abs(size)
    is_rounding = spread <= 4 * EPSILON_64 * bound
    np.minimum(bound, 1.0, out=bound)
    bound *= _noise(epsilon) * share
    return is_rounding | (spread < bound)


def is_residue(
    spread: Floats, holds_zero: np.ndarray, largest: Floats, epsilon: Floats | float
) -> np.ndarray:
    """Where the spread of a column's bulk is a rounding of its `largest` value.

    Sums that should cancel, such as settled balances beside open ones, leave such residue.
    """
    if not np.count_nonzero(small := spread < _noise(EPSILON_32)):
        return small
    # Half types are computed in float32, so their residue is float32's.
    noise = _noise(np.minimum(epsilon, EPSILON_32))
    # Real data in small units reaches below float32's noise, and its largest value may be a fill
    # value. Such a bulk lies away from zero, or is far smaller than any residue of that value.
    noise = np.where(holds_zero & (spread > noise**2 * largest), noise, _noise(EPSILON_64))
    return spread < noise * np.minimum(largest, 1.0)


def is_constant_between(
    low: Floats, high: Floats, largest: Floats, epsilon: Floats | float
) -> np.ndarray:
    """Where two quantiles differ by noise of either kind."""
    with np.errstate(over="ignore"):
        spread = high - low
    residue = is_residue(spread, (low <= 0) & (high >= 0), largest, epsilon)
    return residue | is_constant(spread, high, epsilon)
