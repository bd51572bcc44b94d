"""Integers beyond 2**53, which float64 rounds. Most columns lose nothing that shows."""

from typing import Any

import numpy as np

from gpuscale.errors import BadColumnError
from gpuscale.summaries import Extrema
from gpuscale.typing import Array

VISIBLE_SHARE = 1e-5
"""A rounding step of more than this share of a column's range shows in the scaled values."""


def is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def coarse_columns(extrema: Extrema) -> list[int]:
    """The columns whose range is only a few float64 steps of more than 1."""
    size = np.maximum(-extrema.minimum, extrema.maximum)
    visible = np.spacing(size) > VISIBLE_SHARE * extrema.maximum - VISIBLE_SHARE * extrema.minimum
    return [int(column) for column in np.flatnonzero((size >= 2.0**53) & visible)]


def require_resolution(values: Array, column: int) -> None:
    """Refuse a coarse column of integers, unless it is constant or float64 holds it exactly."""
    if values.dtype.kind not in "iu":
        return
    low, high = int(values.min()), int(values.max())
    step = int(np.spacing(float(max(-low, high))))
    if low != high and (values % step).any():
        raise BadColumnError(
            column,
            "integers that float64 cannot tell apart",
            f"They span {high - low}, and beyond 2**53 they round to steps of {step}. Subtract "
            f"an offset such as {low} first.",
        )


def witnesses(values: Array) -> Array:
    """The few of a column's values that decide `require_resolution`, for batches to merge."""
    least_round = (values & -values).argmin() if values.dtype.kind in "iu" else 0
    return values[[int(values.argmin()), int(values.argmax()), int(least_round)]]


def require_resolution_of(suspects: dict[int, np.ndarray]) -> None:
    """Check a whole data set, by the `witnesses` of the columns that every batch doubted."""
    for column, values in suspects.items():
        low, high = values[:2, None].astype(np.float64)
        if coarse_columns(Extrema(len(values), np.zeros(1, bool), low, high)):
            require_resolution(values, column)
