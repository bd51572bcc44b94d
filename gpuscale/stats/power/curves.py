"""`Power` maps: the textbook curve, the standardised one, and that one with other lambdas."""

from dataclasses import replace

import numpy as np

from gpuscale.floats import two_sum
from gpuscale.maps import Power, unit_anchor
from gpuscale.maps.power_quick import SIGNS
from gpuscale.stats.power.sides import Sides, log_of, rates, rise
from gpuscale.typing import Floats

_HUGE = 1e300
_NEGLIGIBLE_GAIN = 1e-24
"""The least gain of a side that levels off. A smaller one would change no output, and would
keep the map from running in float32."""
_MILD_BIAS = 2.0
_MILD_EXPONENT = 16.0
"""Beyond these, float32 loses digits in adding the bias or in taking the exponential."""


def unstandardized(
    lambdas: Floats,
    side_count: int,
    offset: Floats,
    offset_low: Floats,
    largest_log: Floats | float = 0,
) -> Power:
    """The textbook curve. `largest_log` is how large |log(a + offset)| is expected to get."""
    rate = rates(lambdas, side_count)
    anchor, anchor_low = (
        np.tile(part, (side_count, 1)) for part in unit_anchor(offset, offset_low)
    )
    gain, steep = SIGNS[:side_count] * np.ones_like(rate), abs(rate) * largest_log > _MILD_EXPONENT
    return Power(
        offset, anchor, rate, gain, 0 * gain, offset_low, anchor_low, steep=bool(steep.any())
    )


def standardized(
    sides: Sides, side_count: int, lambdas: Floats, positions: Floats, gain: Floats, bias: Floats
) -> Power:
    """The map of `side_count` sides, from z = gain * g + bias on the sides that have values."""
    rate, anchor = rates(lambdas, len(sides)), sides.value_at(positions)
    logs = sides.nearest_log + positions

    def first_present(values: Floats) -> Floats:
        return np.where(sides.present[0], values[0], values[-1])

    at_zero = first_present(bias + gain * rise(rate, -logs)).clip(-_HUGE, _HUGE)
    slope_at_zero = np.minimum(np.exp(first_present(np.log(abs(gain)) - rate * logs)), _HUGE)

    # A large bias or exponent would lose digits in float32. Move such a side's anchor to where
    # z is zero or, if that is on the other side, to one deviation from x = 0.
    exponent = rate * (sides.reach - positions)
    loses_digits = sides.present & ((abs(bias) > _MILD_BIAS) | (exponent > _MILD_EXPONENT))
    if loses_digits.any():
        level = sides.straddles * sides.signs * np.maximum(sides.signs * at_zero + 1, 0)
        grown = (level - bias) / gain
        logs = np.where(rate == 0, grown, np.log1p(rate * grown) / rate)
        better = np.where(
            loses_digits & (abs(logs) < np.inf), sides.value_at(positions + logs), anchor
        )
        logs, anchor = sides.logs_between(anchor, better), better
        gain, bias = gain * np.exp(rate * logs), bias + gain * rise(rate, logs)

    # A side without training values continues the curve from x = 0, with its value and slope.
    rate, present = rates(lambdas, side_count), np.zeros((side_count, len(lambdas)), bool)
    present[: len(sides)] = sides.present
    least = np.where(~present & (rate <= -1), _NEGLIGIBLE_GAIN, 1 / _HUGE)
    gain = SIGNS[:side_count] * np.maximum(np.where(present, abs(gain), slope_at_zero), least)
    anchor, bias = np.where(present, anchor, 0.0), np.where(present, bias, at_zero)
    return Power(sides.offset, anchor, rate, gain, bias, sides.offset_low, at_zero=at_zero)


def revised(curve: Power, lambdas: Floats, offset: Floats, offset_low: Floats) -> Power:
    """Other lambdas and offsets, with the fitted mean and deviation, as in scikit-learn."""
    rate = rates(lambdas, curve.sides)
    if np.array_equal(rate, curve.rate) and np.array_equal(offset, curve.offset):
        return curve
    logs = log_of(curve.anchor, curve.offset, curve.offset_low)
    gain = curve.gain * np.exp((rate - curve.rate) * logs)
    shift = gain * rise(-rate, logs) - curve.gain * rise(-curve.rate, logs)
    anchor, anchor_low = two_sum(curve.anchor, curve.offset - offset)
    return replace(
        curve,
        offset=offset,
        offset_low=offset_low,
        anchor=anchor,
        anchor_low=anchor_low + curve.anchor_low + (curve.offset_low - offset_low),
        rate=rate,
        gain=gain,
        bias=curve.bias + np.where(rate == curve.rate, 0.0, shift),
    )
