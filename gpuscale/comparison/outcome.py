"""The measures of one scaled column."""

from dataclasses import dataclass, field
from math import nan

import numpy as np

from gpuscale.typing import Floats

BINS = 40
TUKEY_FENCE = 1.5


@dataclass(frozen=True)
class Outcome:
    """What one scaler made of one column. Missing values are left out of every measure.

    Attributes
    ----------
    column : str or int
        The column's name or position.
    scaler : str
        The scaler's label.
    skew : float
        The third standardised moment; 0 for a constant column.
    largest : float
        The largest magnitude.
    outliers : float
        The share of values more than 1.5 interquartile ranges beyond a quartile.
    commonest : float
        The share of values that equal the commonest one.
    reason : str or None
        Why the scaler cannot apply. The measures are then NaN.
    """

    column: str | int
    scaler: str
    skew: float = nan
    largest: float = nan
    outliers: float = nan
    commonest: float = nan
    reason: str | None = None


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins from the lowest value to the highest."""

    lowest: float
    highest: float
    counts: np.ndarray = field(repr=False)


def measure(column: str | int, scaler: str, values: Floats) -> tuple[Outcome, Histogram | None]:
    values = np.sort(values[~np.isnan(values)])
    if not len(values):
        return Outcome(column, scaler, reason="The column has only missing values."), None
    lowest, highest = float(values[0]), float(values[-1])
    largest = max(abs(lowest), abs(highest))
    if np.isinf(largest):
        return Outcome(column, scaler, reason="The values include infinity."), None

    # The shape is measured between 0 and 1, where no unit or offset overflows or cancels.
    unit = np.ldexp(values, -np.frexp(largest)[1])
    unit -= unit[0]
    unit = unit / unit[-1] if highest > lowest else unit + 0.5
    deviations = unit - unit.mean()
    squares = deviations * deviations
    skew = (squares * deviations).mean() / squares.mean() ** 1.5 if highest > lowest else 0.0
    first, third = np.quantile(unit, [0.25, 0.75])
    reach = TUKEY_FENCE * (third - first)
    outliers = np.mean((unit < first - reach) | (unit > third + reach))
    changes = np.flatnonzero(values[1:] != values[:-1])
    commonest = np.diff(changes, prepend=-1, append=len(values) - 1).max() / len(values)
    outcome = Outcome(column, scaler, float(skew), largest, float(outliers), float(commonest))
    return outcome, Histogram(lowest, highest, np.histogram(unit, BINS, (0, 1))[0])
