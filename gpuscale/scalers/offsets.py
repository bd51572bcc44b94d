"""The `offset` that lifts values into a logarithm's domain."""

from numbers import Real

import numpy as np

from gpuscale.errors import BadColumnError
from gpuscale.floats import two_sum
from gpuscale.private_apis import Interval, StrOptions
from gpuscale.scalers.stored import FINITE, Field
from gpuscale.summaries import Extrema
from gpuscale.typing import Floats

OFFSET_CONSTRAINT = [Interval(Real, None, None, closed="neither"), StrOptions({"auto"})]
OFFSET_FIELDS = {
    "offset": Field("offset_", FINITE, needed=True),
    "offset_low": Field("_offset_low", FINITE),
}


def fit_offsets(offset: float | str, default: float, extrema: Extrema) -> tuple[Floats, Floats]:
    """Each column's offset as a high and a low part, so that a minimum of -1e20 lands on 1."""
    lifted = (extrema.minimum <= 0) & (offset == "auto")
    high, low = two_sum(-extrema.minimum, 1.0)
    high = np.where(lifted, high, default if offset == "auto" else float(offset))
    with np.errstate(over="ignore"):
        overflows = extrema.maximum + high == np.inf
    if overflows.any():
        raise BadColumnError(
            int(overflows.argmax()),
            "a value that overflows float64 when the offset is added",
            "Divide the column by a constant first.",
        )
    return high, np.where(lifted, low, 0.0)


def low_part(offset: Floats, fitted_low: Floats | float) -> Floats:
    """The fitted low parts, but for offsets since assigned that they cannot belong to."""
    return np.where(offset + fitted_low == offset, fitted_low, 0.0)
