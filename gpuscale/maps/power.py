"""Box-Cox and Yeo-Johnson, with the standardising folded in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpuscale.costs import Cost
from gpuscale.floats import FLOAT32
from gpuscale.formulas import Ops, Picker, log_near_one
from gpuscale.maps.base import Table, is_moderate
from gpuscale.maps.log_axis import LARGEST_EXPONENT, LogAxis, require_positive
from gpuscale.maps.pointwise import Pointwise, rounding_of
from gpuscale.maps.quick import QuickForm, Step
from gpuscale.summaries import Extrema
from gpuscale.typing import Array, Floats

_SIGNS = np.array([[1.0], [-1.0]])
_MOST_MAGNIFICATION = 22.0
"""Float32 meets the tolerance where a formula magnifies its roundings by no more than this."""
_FLAT_RATE = {4: 2.0**-28, 8: 2.0**-62}
"""By the precision's size: a rate that can be divided by, with the curve of a rate of zero."""


@dataclass(frozen=True, eq=False)
class Power(Pointwise):
    """Box-Cox (one side, a = x) or Yeo-Johnson (x >= 0 and x < 0, a = |x|, offset 1).

        u = log((a + offset) / (anchor + offset))
        z = gain * expm1(rate * u) / rate + bias

    `anchor`, `rate`, `gain` and `bias` are (sides, features). About an anchor amid the data, years
    to the power 70 neither overflow nor cancel.
    """

    cost = Cost.LOGARITHM
    header = "maps/power.cuh"
    per_feature = (
        *("offset", "offset_low", "at_zero", "limits"),
        *("anchor", "anchor_low", "rate", "gain", "bias"),
    )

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
    limits: Floats | float = math.nan
    """(2, features): the lowest and highest training x, where these round onto the asymptote of
    a curve that levels off. The inverse then gives them in place of infinity. Else NaN."""
    rounded_zero: Floats | None = None
    """From `for_widened`: z at x = 0, as each column stored it."""

    @property
    def sides(self) -> int:
        return len(self.rate)

    def float32_suffices(self) -> bool:
        # A side that starts this far out is one that standardised data does not reach.
        reached = ~(abs(self.bias) > 1e6) | (self.sides == 1)
        arrays = (each[reached] for each in (self.anchor, self.rate, self.gain, self.bias))
        return not self.steep and is_moderate(self.offset, *arrays)

    def cuda_formula(self) -> tuple[Any, ...]:
        return "Power", self.sides

    def check(self, extrema: Extrema) -> None:
        if self.sides == 1 and not self.inverse:
            require_positive(extrema, self.offset, self.offset_low, "The Box-Cox transformation")

    def for_widened(self, dtypes: Sequence[np.dtype[Any]]) -> Self:
        if not self.inverse:
            return self
        at_zero = zip(self._image_of_zero()[:, None], dtypes, strict=True)
        with np.errstate(over="ignore"):
            rounded = [Ops(np).rounded(value, dtype.name) for value, dtype in at_zero]
        return replace(self, rounded_zero=np.concatenate(rounded))

    def rows(self) -> dict[str, Floats]:
        """NaN is kept out, since a checkpoint that holds one does not equal itself."""
        at_zero = self._image_of_zero()
        return self._curve_rows() | {"at_zero": np.where(self.offset > 0, at_zero, 0.0)}

    def with_table(self, table: Mapping[str, Floats]) -> Self:
        limits = np.where(table["has_limits"] > 0.5, table["limits"], np.nan)
        return Pointwise.with_table(self, {**table, "limits": limits})

    def _curve_rows(self) -> dict[str, Floats]:
        rows, (sides, features) = Pointwise.rows(self), self.rate.shape
        has_limits = np.full((2, features), ~np.isnan(self.limits))
        return rows | {
            "anchor_low": np.full((sides, features), rows["anchor_low"]),
            "limits": np.where(has_limits, self.limits, 0.0),
            "has_limits": has_limits.astype(float),
        }

    def _image_of_zero(self) -> Floats:
        """z at x = 0, or NaN where zero is outside the domain."""
        if self.rounded_zero is not None:
            return self.rounded_zero
        if self.sides == 2:
            return np.full(self.offset.shape, self.at_zero, float)
        if not np.count_nonzero(self.offset > 0):
            return np.full(self.offset.shape, np.nan)
        with np.errstate(all="ignore"):
            return np.asarray(_curve(Ops(np), np.zeros(len(self.offset)), self._curve_rows(), None))

    def forward(self, ops: Ops, x: Array, table: Table) -> Array:
        z = _curve(ops, x, table, ops.picker(x < 0) if self.sides == 2 else None)
        # Zero must give the very bits that the inverse takes back to zero.
        return _pin(ops, (x == 0) & _has_zero(table), ops.cast(table["at_zero"], x.dtype), z)

    def backward(self, ops: Ops, z: Array, table: Table, source: str, slack: Array) -> Array:
        xp = ops.xp
        at_zero = ops.cast(ops.rounded(table["at_zero"], source), z.dtype)
        pick = ops.picker(z < at_zero) if self.sides == 2 else None
        axis, rate, gain, bias = _side(ops, table, z, pick)
        w = (z - bias) / gain
        room = 1 + w * rate  # Zero at the curve's end, beyond which z has no preimage.
        rounding = (1 + abs(rate * bias / gain)) * rounding_of(source)

        def log1p(t: Array) -> Array:
            t = ops.clip(t, -1, xp.finfo(t.dtype).max)  # Infinity would spoil the correction.
            return log_near_one(ops, t + 1, t)

        within = ops.choose(room <= 0, lambda: xp.zeros_like(z), lambda: w)
        a = axis.from_logs(ops, _over_rate(ops, log1p, within, rate))
        if ops.may_hold(near_end := room <= rounding):
            # With a positive rate the curve ends where a + offset is zero. With a negative one it
            # levels off, and only a training value that is known to lie there can come back.
            limits = xp.where(table["has_limits"] > 0.5, table["limits"], math.nan)
            lowest, highest = ops.cast(limits, z.dtype)
            farthest = highest if pick is None else pick(-lowest, highest)
            end = xp.where(rate < 0, farthest, xp.zeros_like(z) - (0 if pick else axis.offset))
            beyond = (room <= 0) | (near_end & (rate < 0) & (a > farthest))
            a = xp.where(beyond, end, a)
            a = ops.refuse((room < -rounding) | (beyond & xp.isnan(end)), a)
        if pick is not None:
            a = _pin(ops, a < 0, xp.zeros_like(a), a)
            a = pick(-a, a)
        is_zero = z == at_zero if slack is None else abs(z - at_zero) <= slack
        return _pin(ops, is_zero & _has_zero(table), xp.zeros_like(a), a)

    def unbounded_quick_form(self, precision: np.dtype[Any], source: str) -> QuickForm:
        at_zero = self._image_of_zero()
        axis, gain, bias, is_textbook = self._cheapest_anchor(at_zero)
        flat = _FLAT_RATE[precision.itemsize]
        rate = np.where(abs(self.rate) < flat, flat, self.rate)
        # The steps divide gain by rate, and float32 must hold the quotient times exp(16).
        usable = (abs(gain) < 1e20) & (abs(gain) > 1e-25) & (abs(bias) < 1e20) & (abs(rate) < 1e9)
        gain, bias = np.where(usable, gain, _SIGNS[: self.sides]), np.where(usable, bias, 0)
        height, logs = gain / rate, axis.steps(precision, self.inverse)
        # The range of u in which float32 holds the ratio, and exp(rate * u) keeps its digits.
        ends = np.minimum(LARGEST_EXPONENT / abs(rate), 60.0)
        least, most = np.where(rate < 0, -ends, -60.0), np.where(rate < 0, 60.0, ends)
        steps: list[Step]
        if self.inverse:
            at_zero = Ops(np).rounded(at_zero, source)
            steps = [("subtract", bias), ("divide", height), ("log1p",), ("divide", rate), *logs]
            if self.sides == 2:
                steps += [("abs",), ("multiply", _SIGNS * np.ones_like(rate))]
            lowest, highest = _invertible(rate, gain, bias, precision)
        else:
            steps = [("abs",)] if self.sides == 2 else []
            steps += [*logs, ("multiply", rate), ("expm1",), ("multiply", height), ("add", bias)]
            lowest, highest = axis.inputs_between(least, most, precision)
            if self.sides == 2:
                lowest[1], highest[1] = -highest[1], -lowest[1]
        lowest, highest = np.where(usable, lowest, np.inf), np.where(usable, highest, -np.inf)
        split = at_zero if self.inverse else 0.0
        has_zero = _has_zero({"offset": self.offset, "at_zero": at_zero})
        # A Yeo-Johnson curve that is anchored at zero takes it there and back by itself.
        is_exact = (
            is_textbook and self.sides == 2 and (source == precision.name or not self.inverse)
        )
        form = QuickForm(steps, lowest[0], highest[0])
        if not is_exact and has_zero.any():
            ends = (at_zero, 0.0) if self.inverse else (0.0, at_zero)
            form = replace(form, pinned=(np.where(has_zero, ends[0], np.nan), ends[1]))
        if self.sides == 1:
            return form
        lowest, highest = _joined(lowest, highest, split)
        return replace(form, lowest=lowest, highest=highest, split=split)

    def _cheapest_anchor(self, at_zero: Floats) -> tuple[LogAxis, Floats, Floats, bool]:
        """The axis, gain and bias, and whether these are the textbook's, with a base of 1.

        That spares a quick form half its sweeps, but cancels where data lies far from 1.
        """
        base = (self.anchor + self.offset) + (self.anchor_low + self.offset_low)
        axis = LogAxis(self.offset, self.offset_low, self.anchor, self.anchor_low, base)
        if self.sides == 2 or not np.count_nonzero(self.offset):
            log_base = (np.log if self.sides == 1 else np.log1p)(self.anchor)
            log_base += self.anchor_low / base
            exponent = self.rate * log_base
            rise = np.where(exponent == 0, log_base, -np.expm1(-exponent) / self.rate)
            bias = self.bias - self.gain * rise
            if np.all((1 + abs(bias)) * (2 + exponent.clip(min=0)) <= _MOST_MAGNIFICATION):
                axis = LogAxis(self.offset, 0.0, 1 - self.offset, 0.0)
                bias = bias if self.sides == 1 else np.array([at_zero, at_zero])
                return axis, self.gain * np.exp(-exponent), bias, True
        return axis, self.gain, self.bias, False


def _has_zero(table: Table) -> Array:
    """Whether zero is in the domain, and `at_zero` has not been cut short of overflowing."""
    return (table["offset"] > 0) & (abs(table["at_zero"]) < 1e299)


def _side(ops: Ops, table: Table, x: Array, pick: Picker | None) -> tuple[LogAxis, Any, Any, Any]:
    """Each value's axis, rate, gain and bias, in the precision of x."""
    offset, anchor = (table["offset"], table["offset_low"]), (table["anchor"], table["anchor_low"])
    base = (anchor[0] + offset[0]) + (anchor[1] + offset[1])
    rest = [ops.cast(row, x.dtype) for row in (base, table["rate"], table["gain"], table["bias"])]
    rows = [*ops.split(*anchor, x), *rest]
    own = [row[0] if pick is None else pick(row[1], row[0]) for row in rows]
    return LogAxis(*ops.split(*offset, x), *own[:3]), own[3], own[4], own[5]


def _curve(ops: Ops, x: Array, table: Table, pick: Picker | None) -> Array:
    axis, rate, gain, bias = _side(ops, table, x, pick)
    a = x if pick is None else pick(-x, x)  # Not abs(x), whose slope at zero is zero.
    return _over_rate(ops, ops.expm1, axis.to_logs(ops, a), rate) * gain + bias


def _over_rate(ops: Ops, curve: Any, x: Array, rate: Array) -> Array:
    """curve(rate * x) / rate, which tends to x as the rate goes to zero."""
    flat = rate == 0
    return ops.choose(flat, lambda: x, lambda: curve(x * rate) / (rate + flat))


def _pin(ops: Ops, where: Array, exact: Array, near: Array) -> Array:
    """`exact` in place of a result that is off by rounding, with that result's gradient."""
    return ops.choose(where, lambda: ops.with_slope_of(near, exact), lambda: near)


def _invertible(
    rate: Floats, gain: Floats, bias: Floats, precision: np.dtype[Any]
) -> tuple[Floats, Floats]:
    """Each side's range of z in which the inverse magnifies roundings little enough.

    With w = (z - bias) / gain, that factor is (|w| + |bias / gain|) / (1 + rate * w).
    """
    most = _MOST_MAGNIFICATION * (1 if precision == FLOAT32 else 64)
    room, ends = np.maximum(most - abs(bias / gain), 0), []
    for sign in (-1, 1):
        slope = 1 - sign * most * rate
        # Keep |u| small too: exp magnifies its rounding.
        reach = sign * np.expm1(np.minimum(sign * LARGEST_EXPONENT * rate, 20)) / rate
        w = np.where(slope > 0, np.minimum(room / slope, reach), reach)
        ends.append(bias + gain * sign * w * (room > 0))
    margin = 2 * float(np.finfo(precision).eps) * abs(bias)
    return np.minimum(*ends) + margin * (room == 0), np.maximum(*ends) - margin * (room == 0)


def _joined(lowest: Floats, highest: Floats, split: Any) -> tuple[Floats, Floats]:
    """One range from those of the two sides: both if they meet at the split, else the wider."""
    start, stop = np.maximum(lowest[0], split), np.minimum(highest[1], split)
    upper, lower = highest[0] - start, stop - lowest[1]
    meet = (start == stop) & (upper >= 0) & (lower >= 0)
    # The split itself belongs to the upper side, so the lower side alone stops short of it.
    stop = stop - (1e-6 * abs(stop) + 1e-30)
    return (
        np.where(meet | (lower > upper), lowest[1], start),
        np.where(meet | ~(lower > upper), highest[0], stop),
    )
