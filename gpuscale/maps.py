"""A fitted scaler as plain data, in float64, with one entry per feature.

`table(precision)` lays a map out for arithmetic in float32 or float64; NumPy, CUDA and torch
all read that layout. Maps compare by identity, and backends cache their tables on them.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from gpuscale.costs import Cost
from gpuscale.errors import BadColumnError
from gpuscale.floats import FLOAT32, FLOAT64, fits_float32, split, two_sum
from gpuscale.summaries import Extrema
from gpuscale.typing import Floats

NORMAL_TAIL = 1e-7
NORMAL_LIMIT = 5.199337582605575
"""Normal scores stop at the tail and the score where scikit-learn's do."""


def edge_bits(dtype: np.dtype[Any]) -> int:
    """How near the edge of its domain a power inverse's input counts as on it.

    With a positive rate, a tiny value maps to where 1 + rate * w is 0 but for rounding. Down to
    `-2**-bits * (1 + abs(rate * bias / gain))` the inverse gives the edge, and not NaN: -offset
    for Box-Cox and 0 for Yeo-Johnson.
    """
    return {"bfloat16": 7, "float16": 10, "float32": 20}.get(dtype.name, 49)


def _moderate(*arrays: Floats | float) -> bool:
    """Whether values are zero, NaN or far from both ends of float32's range."""
    size = np.abs(np.concatenate(arrays, axis=None))
    return not np.count_nonzero((size > 1e30) | ((size < 1e-25) & (size > 0)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Map:
    cost: ClassVar[Cost] = Cost.LIGHT

    inverse: bool = False
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "cache": {}}

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32 arithmetic meets the tolerance for float32 output."""
        return True

    def precision(self, source: np.dtype[Any], result: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype to compute in."""
        narrow = fits_float32(source) and fits_float32(result) and self.suits_float32
        return FLOAT32 if narrow else FLOAT64

    @property
    def needs_positive(self) -> bool:
        """Whether x + offset must be above zero. The table then starts with the offset's parts."""
        return False

    def check(self, extrema: Extrema) -> None:
        """Raise for the first column whose finite values the map does not take."""


@dataclass(frozen=True, eq=False)
class Affine(Map):
    """z = (x - center) / (scale / shrink) * span + bias, then clipped (forward only).

    A scale too large for float64 is given times a power of two, `shrink`. Dividing, rather than
    multiplying by a reciprocal, takes a column's maximum to exactly 1.
    """

    center: Floats
    scale: Floats
    center_low: Floats | float = 0.0
    shrink: Floats | float = 1.0
    span: float = 1.0
    bias: float = 0.0
    clip: tuple[float, float] | None = None

    @cached_property
    def suits_float32(self) -> bool:
        # A large bias cancels where the output crosses zero.
        plain = abs(self.bias) <= 2 and not np.count_nonzero(self.shrink != 1)
        return plain and _moderate(self.center, self.scale, self.span)

    def table(self, precision: np.dtype[Any]) -> np.ndarray:
        """Rows: shrink, center, center_low, scale. Forward, x is multiplied by shrink first."""
        # x - center must not overflow either.
        shrink, center, low, scale = self.shrink, self.center, self.center_low, self.scale
        if np.count_nonzero(huge := np.abs(center) > 1e290):
            more = np.where(huge, 0.25, 1.0)
            shrink, scale = shrink * more, scale * more
        if np.count_nonzero(shrink != 1):
            center, low = center * shrink, low * shrink
        table = np.empty((4, len(center)), precision)
        table[0], table[3] = shrink, scale
        table[1], table[2] = split(center, low, precision)
        return table

    def output_range(self, precision: np.dtype[Any]) -> np.ndarray:
        """span, bias, lowest, highest; rounded so that span + bias does not overshoot."""
        span, bias = precision.type(self.span), precision.type(self.bias)
        while span + bias > precision.type(self.span + self.bias):
            span = np.nextafter(span, precision.type(0))
        return np.array([span, bias, *(self.clip or (-np.inf, np.inf))], precision)


def _require_positive(
    extrema: Extrema, offset: Floats, offset_low: Floats | float, rule: str
) -> None:
    with np.errstate(over="ignore"):
        outside = (extrema.minimum + offset) + offset_low <= 0
    if outside.any():
        column = int(outside.argmax())
        raise BadColumnError(
            column,
            f"the value {extrema.minimum[column]:g}",
            f"{rule} can only be applied to strictly positive data, and the offset there is "
            f"{offset[column]:g}. Negative values in data, and zeros, need a larger offset, "
            "offset='auto' or PowerTransformer(method='yeo-johnson').",
        )


def unit_anchor(offset: Floats, offset_low: Floats | float) -> tuple[Floats, Floats]:
    """The x at which x + offset is 1, as a high and a low part."""
    anchor, low = two_sum(-offset, 1.0)
    return anchor, low - offset_low


@dataclass(frozen=True, eq=False)
class Log(Map):
    """z = gain * log(x + offset + offset_low). The low part keeps the 1 of `1 - minimum`."""

    cost = Cost.LOGARITHM

    offset: Floats
    gain: float = 1.0
    offset_low: Floats | float = 0.0

    @cached_property
    def suits_float32(self) -> bool:
        return _moderate(self.offset) and abs(self.gain) <= 4

    def table(self, precision: np.dtype[Any]) -> np.ndarray:
        """Rows: offset, offset_low, anchor, anchor_low, gain. The anchor maps to zero."""
        offset = split(self.offset, self.offset_low, precision)
        anchor = split(*unit_anchor(self.offset, self.offset_low), precision)
        return np.array([*offset, *anchor, np.full_like(self.offset, self.gain)], precision)

    @property
    def needs_positive(self) -> bool:
        return not self.inverse

    def check(self, extrema: Extrema) -> None:
        if self.needs_positive:
            _require_positive(extrema, self.offset, self.offset_low, "The logarithm")


@dataclass(frozen=True, eq=False)
class Power(Map):
    """Box-Cox (one side, a = x) or Yeo-Johnson (x >= 0 and x < 0, a = |x|, offset 1).

        u = log((a + offset) / (anchor + offset))
        z = gain * expm1(rate * u) / rate + bias

    `anchor`, `rate`, `gain` and `bias` are (sides, features). Standardising is folded into them:
    about an anchor amid the data, years to the power 70 neither overflow nor cancel.
    """

    cost = Cost.LOGARITHM

    offset: Floats
    anchor: Floats
    rate: Floats
    gain: Floats
    bias: Floats
    offset_low: Floats | float = 0.0
    anchor_low: Floats | float = 0.0
    at_zero: Floats | float = 0.0
    """Yeo-Johnson's z at x = 0, where its inverse changes sides."""
    steep: bool = False
    """Whether rate * u is known to get too large for float32 to hold its exponential's digits."""

    @property
    def sides(self) -> int:
        return len(self.rate)

    @cached_property
    def suits_float32(self) -> bool:
        arrays = (self.offset, self.anchor, self.rate, self.gain, self.bias)
        return not self.steep and _moderate(*arrays)

    def table(self, precision: np.dtype[Any]) -> np.ndarray:
        """Rows: offset, offset_low, at_zero; then for each side anchor, anchor_low,
        base (anchor + offset), rate, gain, bias."""
        anchor, anchor_low = split(self.anchor, self.anchor_low, precision)
        base = (self.anchor + self.offset) + (self.anchor_low + self.offset_low)
        sides = np.stack([anchor, anchor_low, base, self.rate, self.gain, self.bias], axis=1)
        offset = split(self.offset, self.offset_low, precision)
        at_zero = np.broadcast_to(self.at_zero, self.offset.shape)
        with np.errstate(over="ignore"):
            return np.array([*offset, at_zero, *sides.reshape(-1, len(self.offset))], precision)

    @property
    def needs_positive(self) -> bool:
        return self.sides == 1 and not self.inverse

    def check(self, extrema: Extrema) -> None:
        if self.needs_positive:
            _require_positive(extrema, self.offset, self.offset_low, "The Box-Cox transformation")


@dataclass(frozen=True, eq=False)
class Quantile(Map):
    """The rank of x among evenly spaced quantiles, (levels, features), linear between them.

    A value equal to several gets the middle of their ranks. One at or below the first gets 0,
    and otherwise one at or above the last gets 1. `normal` takes ranks to normal scores, from
    the nearer tail and within NORMAL_LIMIT. A column of NaN quantiles gives NaN. As in
    scikit-learn, a uniform map of a single level gives 0 for every value.
    """

    cost = Cost.HEAVY

    quantiles: Floats
    normal: bool = False

    def table(self, precision: np.dtype[Any], source: np.dtype[Any]) -> np.ndarray:
        """The quantiles; forward, rounded as a float input was, so that ties keep their rank."""
        if len(self.quantiles) == 1 and not (self.inverse or self.normal):
            top = np.where(np.isnan(self.quantiles), np.nan, np.finfo(precision).max)
            return top.astype(precision)
        stored = precision if self.inverse or source.kind in "iub" else source
        with np.errstate(over="ignore"):
            rounded = self.quantiles.astype(stored).astype(precision, copy=False)
        # A quantile beyond the input's range equals no input, so it need only stay in order.
        beyond = np.isinf(rounded)
        if beyond.any():
            largest = np.finfo(precision).max
            rounded[beyond] = self.quantiles[beyond].clip(-largest, largest)
        return np.ascontiguousarray(rounded)


@dataclass(frozen=True, eq=False)
class UnitNorm(Map):
    """Each row over its norm across the features. A row of zeros stays zero."""

    norm: Literal["l1", "l2", "max"]

    def check(self, extrema: Extrema) -> None:
        if extrema.has_nan.any():
            raise BadColumnError(
                int(extrema.has_nan.argmax()),
                "NaN",
                "A row with a missing value has no norm: impute it or drop the row.",
            )
