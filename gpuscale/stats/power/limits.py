"""How far from 1 lambda may go before training values are lost.

Away from 1 the curve flattens at one end of the column: the top for lambda < 1, the bottom for
lambda > 1. It resolves a step there if it rises over it by a few float32 roundings of its whole
height. The rule reads only the extrema, so every backend and chunking agrees on it.
"""

from dataclasses import dataclass

import numpy as np

from gpuscale.stats.power.sides import Sides, rise
from gpuscale.typing import Floats

WELL_SEPARATED = 1.0
RECOVERED = 0.01
"""Steps, as shares of |x| + offset at the flat end. A lambda that merges values the first apart
is pulled back until the inverse recovers them to within the second."""

_STEP_RANGE = (1e-3, 1e-2)
"""As shares of the column's range: the least that |x| + offset counts for, and the longest step."""
_RESOLUTION = 4 * float(np.finfo(np.float32).eps)
_RAW_FLOAT64_RESOLUTION = 1e-11
_BISECTIONS = 22


@dataclass(frozen=True)
class Limits:
    """Arrays are (2, features): the top end of each column, then the bottom."""

    pivot: Floats
    """The lambda at which the curve is a logarithm towards that end."""
    reach: Floats
    """How far the end is in logarithms: from zero in a column of both signs, else from the
    value nearest to zero."""
    range_share: Floats
    """The column's range over |x| + offset at the end."""
    origin: Floats
    """How far towards that end the unstandardised curve is zero, in the same measure."""
    raw_dtype: np.dtype[np.floating] | None
    """The output's dtype, if it is not standardised."""

    @classmethod
    def of(cls, sides: Sides, raw_dtype: np.dtype[np.floating] | None) -> "Limits":
        positive, negative = sides.present[0], sides.present[-1] & (len(sides) == 2)
        ends = np.array(
            [
                np.where(positive, sides.farthest[0], sides.nearest[-1]),
                np.where(negative, sides.farthest[-1], sides.nearest[0]),
            ]
        )
        base, start = sides.base(ends), (sides.signs * sides.nearest_log).sum(axis=0)
        return cls(
            np.array([np.where(positive, 0.0, 2.0), np.where(negative, 2.0, 0.0)]),
            np.array([sides.reach[0], np.where(negative, sides.reach[-1], 0.0)]),
            ((sides.farthest - sides.nearest)[:, None] / base).sum(axis=0),
            np.array([-start, start]),
            raw_dtype,
        )

    def pull(self, lambdas: Floats, step: float, chosen: np.ndarray) -> Floats:
        """The lambdas, with those chosen moved towards 1 as far as they must."""
        columns = np.flatnonzero(chosen & ~self._allows(lambdas, step))
        if not columns.size:
            return lambdas
        arrays = (self.pivot, self.reach, self.range_share, self.origin)
        pivot, reach, range_share, origin = (array[:, columns] for array in arrays)
        few = Limits(pivot, reach, range_share, origin, self.raw_dtype)
        # The interval does not depend on the lambdas given, and so neither does the limit.
        span = np.arcsinh(64 + 64 / np.maximum(reach.sum(axis=0), 1e-300))
        span *= np.sign(lambdas[columns] - 1)
        allowed = np.zeros_like(span)
        for _ in range(_BISECTIONS):
            span /= 2
            allowed += span * few._allows(1 + np.sinh(allowed + span), step)
        pulled = lambdas.copy()
        limit = 1 + np.sinh(allowed)
        pulled[columns] = np.where(
            abs(limit - 1) < abs(pulled[columns] - 1), limit, pulled[columns]
        )
        return pulled

    def _allows(self, lambdas: Floats, step: float) -> np.ndarray:
        rate = np.array([lambdas - self.pivot[0], self.pivot[1] - lambdas])
        flat = np.array([lambdas < 1, lambdas >= 1])
        share = np.where(flat[0], *self.range_share)
        least, most = _STEP_RANGE
        log_step = np.minimum(step * np.maximum(1, least * share), np.minimum(most * share, 1e300))
        log_slope = np.where(flat[0], *(rate * self.reach))

        def resolves(reach: Floats, resolution: float) -> np.ndarray:
            exponent = rate * reach
            heights = np.exp(np.maximum(exponent, 0) - log_slope) * rise(-abs(rate), reach)
            return np.asarray(log_step >= resolution * heights.sum(axis=0))

        allowed = resolves(self.reach, _RESOLUTION)
        if self.raw_dtype is not None:
            # The output is rounded at its distance from zero, which may lie past the steep end.
            allowed &= resolves(
                np.where(flat, self.reach, np.maximum(self.reach, self.origin)),
                _RAW_FLOAT64_RESOLUTION if self.raw_dtype == np.float64 else _RESOLUTION,
            )
            # Both the power and the output, which is the power over the rate, must be finite.
            logs = self.reach - self.origin
            size = np.maximum(abs(rise(rate, logs)), abs(rate * rise(rate, logs)))
            allowed &= (size <= np.finfo(self.raw_dtype).max / 2).all(axis=0)
        return np.asarray(allowed | (lambdas == 1))
