"""Tells a few outliers beside a bulk from a rare flag or mostly-zero amounts.

Either kind of column can want a lambda at which the curve flattens and merges the values at one
end. Outliers may merge: the bulk carries the information. In a flag they are the information.
The verdict rests on exact quantiles, so every backend and chunking agrees on it.
"""

from dataclasses import replace

import numpy as np

from gpuscale.sources.base import Source
from gpuscale.stats.power.sides import Sides
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Floats

ROWS_PER_OUTLIER = 1000
"""Outliers are fewer than one value in so many."""
_NOISE_ROUNDINGS = 8
"""Quartiles within so many roundings of each other are no spread."""
_SURE_SAMPLE = 200
"""If 3 in 4 of so many drawn values are tied, the odds that most rows are not are below 1e-12."""
_QUARTILES = np.array([0.25, 0.5, 0.75])


def bulk_extrema(
    source: Source,
    sample: Source,
    extrema: Extrema,
    sides: Sides,
    count: Floats,
    flat_end: np.ndarray,
) -> Extrema:
    """The extrema without the outliers at the flat end, in columns whose bulk has a spread.

    `flat_end` is 1 for the top, -1 for the bottom and 0 to leave a column as it is. `count` is
    each column's number of values.
    """
    top, chosen = flat_end > 0, (flat_end != 0) & (count > ROWS_PER_OUTLIER)
    if chosen.any() and sample is not source:
        # Flags are common, and the sample shows most of them without a pass over all rows.
        lower, _, upper = sample.quantiles(Levels(_QUARTILES, 1.0))
        tied = np.where(top, upper == extrema.minimum, lower == extrema.maximum)
        chosen &= ~tied | (count * sample.rows() < _SURE_SAMPLE * extrema.rows)
    if not chosen.any():
        return extrema

    lowest, lower, median, upper, highest = _bulk_quantiles(source, count, chosen)
    spread = (upper - lower) / sides.base(abs(median) if len(sides) == 2 else median)
    rounding = min(np.finfo(extrema.dtype).eps, np.finfo(np.float32).eps)
    mostly_one_value = median == np.where(top, lowest, highest)
    chosen &= (spread > _NOISE_ROUNDINGS * rounding) & ~mostly_one_value
    return replace(
        extrema,
        minimum=np.where(chosen & ~top, lowest, extrema.minimum),
        maximum=np.where(chosen & top, highest, extrema.maximum),
    )


def _bulk_quantiles(source: Source, count: Floats, chosen: np.ndarray) -> Floats:
    """(5, features): the bulk's lowest value, the quartiles, and its highest value."""
    last = np.where(chosen, count, count[chosen][0]) - 1
    # A hair inwards, so that rounding cannot mix a share of an outlier into the quantile.
    tail = last // ROWS_PER_OUTLIER / last + 1e-14
    wanted = np.array([tail, *(_QUARTILES[:, None] + 0 * tail), 1 - tail])
    levels, places = np.unique(wanted, return_inverse=True)
    found = source.quantiles(Levels(levels, 1.0))
    return np.take_along_axis(found, places.reshape(wanted.shape), axis=0)
