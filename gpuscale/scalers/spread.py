"""From a column's spread to its scale: also where that is beyond float64."""

from typing import Any, TypeAlias

import numpy as np

from gpuscale.errors import BadColumnError
from gpuscale.maps import Affine
from gpuscale.typing import Floats

SHRINK = 0.25
"""A spread that overflows float64 is kept times this. Saved files rely on the value."""

Scales: TypeAlias = tuple[Floats, Floats | None]
"""Scales; and if any of them overflowed, what stands in for it: the scale times `SHRINK`."""


def scales_between(
    low: Floats | float, high: Floats, constant: np.ndarray, factor: float = 1.0
) -> Scales:
    """`(high - low) * factor`, where a constant column counts as 1 wide."""
    with np.errstate(over="ignore"):
        scale = high - low
        scale[constant] = 1.0
        if factor != 1:
            scale *= factor
        wide = np.isinf(scale)
        if not np.count_nonzero(wide):
            return scale, None
        shrunk = np.where(wide, (high * SHRINK - low * SHRINK) * factor, scale)
        if np.isinf(shrunk).any():
            column, fix = int(np.isinf(shrunk).argmax()), "Divide it by a constant first."
            raise BadColumnError(column, "a spread far beyond float64", fix)
        return np.where(wide, shrunk / SHRINK, scale), shrunk


def affine(center: Floats, scale: Floats, shrunk: Floats | None, **fields: Any) -> Affine:
    """(x - center) / scale, where `shrunk` stands in for the scales that overflowed, if any did."""
    if shrunk is not None:
        wide = np.isinf(scale)
        scale, fields["shrink"] = np.where(wide, shrunk, scale), np.where(wide, SHRINK, 1.0)
    return Affine(center, scale, **fields)


def same(assigned: Floats, fitted: Floats) -> np.ndarray:
    """Where an attribute still has its fitted value."""
    equal: np.ndarray = assigned == fitted
    return equal | (np.isnan(assigned) & np.isnan(fitted))


def has_bits_of(attribute: object, fitted: Floats) -> bool:
    """Whether a whole attribute is as the fit left it. Quicker than `same` on a small batch."""
    return type(attribute) is np.ndarray and attribute.tobytes() == fitted.tobytes()
