"""The `quantile_range` parameter, and the percentiles that it asks for."""

from numbers import Real
from typing import Any

import numpy as np

from gpuscale.sources.base import Source
from gpuscale.summaries import Levels
from gpuscale.typing import Floats


def require_percentiles(limits: tuple[Any, ...], may_coincide: bool) -> None:
    numbers = len(limits) == 2 and all(isinstance(limit, Real) for limit in limits)
    if not (numbers and 0 <= limits[0] <= limits[1] <= 100) or (
        limits[0] == limits[1] and not may_coincide
    ):
        raise ValueError(
            f"Invalid quantile range: {limits}. quantile_range takes two ascending percentiles, "
            "from 0 to 100."
        )


def percentiles_and_largest(
    source: Source, percents: set[float]
) -> tuple[dict[float, Floats], Floats]:
    """Each column's percentiles, and from the same passes its largest magnitude."""
    ordered = sorted({0.0, *percents, 100.0})
    table = source.quantiles(Levels(np.array(ordered, np.float64), 100.0))
    return dict(zip(ordered, table, strict=True)), np.maximum(-table[0], table[-1])
