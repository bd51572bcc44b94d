"""From a column's spread to its scale: also where that is beyond float64."""

import numpy as np

from gpuscale.errors import BadColumnError
from gpuscale.maps import Affine
from gpuscale.scalers.noise import is_constant as is_constant
from gpuscale.typing import Floats

SHRINK = 0.25
"""A spread that overflows float64 is kept times this. Saved files rely on the value."""


def span_between(
    low: Floats, high: Floats, constant: np.ndarray, factor: float = 1.0
) -> tuple[Floats, Floats]:
    """`(high - low) * factor` as a finite scale and its `shrink`. A constant column's span is 1."""
    with np.errstate(over="ignore"):
        scale = np.where(constant, 1.0, high - low) * factor
        wide = np.isinf(scale)
        if not wide.any():
            return scale, np.ones_like(scale)
        shrunk = (high * SHRINK - low * SHRINK) * factor
    if np.isinf(shrunk).any():
        column = int(np.isinf(shrunk).argmax())
        raise BadColumnError(
            column, "a spread far beyond float64", "Divide it by a constant first."
        )
    return np.where(wide, shrunk, scale), np.where(wide, SHRINK, 1.0)


def unshrunk(scale: Floats, shrink: Floats) -> Floats:
    """The scale as users see it: infinite where float64 cannot hold it."""
    with np.errstate(over="ignore"):
        return scale / shrink


def affine(
    center: Floats, scale: Floats, shrunk: Floats | None, center_low: Floats | float = 0.0
) -> Affine:
    """(x - center) / scale, where `shrunk` stands in for the scales that overflowed, if any did."""
    if shrunk is None:
        return Affine(center, scale, center_low)
    wide = np.isinf(scale)
    return Affine(center, np.where(wide, shrunk, scale), center_low, np.where(wide, SHRINK, 1.0))


def same(assigned: Floats, fitted: Floats) -> np.ndarray:
    """Where an attribute still has its fitted value."""
    equal: np.ndarray = assigned == fitted
    return equal if equal.all() else equal | (np.isnan(assigned) & np.isnan(fitted))
