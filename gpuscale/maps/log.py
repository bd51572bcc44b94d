"""The logarithm."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuscale.costs import Cost
from gpuscale.floats import FLOAT32
from gpuscale.formulas import Ops
from gpuscale.maps.base import Table, is_moderate
from gpuscale.maps.log_axis import LogAxis, require_positive, unit_anchor
from gpuscale.maps.pointwise import Pointwise, rounding_of
from gpuscale.maps.quick import Pin, QuickForm
from gpuscale.summaries import Extrema
from gpuscale.typing import Array, Floats


@dataclass(frozen=True, eq=False)
class Log(Pointwise):
    """z = gain * log(x + offset + offset_low). The low part keeps the 1 of `1 - minimum`."""

    cost = Cost.LOGARITHM
    header = "maps/log.cuh"
    per_feature = ("offset", "offset_low")
    scalars = ("gain",)

    offset: Floats
    gain: float = 1.0
    offset_low: Floats | float = 0.0

    def float32_suffices(self) -> bool:
        return is_moderate(self.offset) and abs(self.gain) <= 4

    def keeps_zeros(self) -> bool:
        return not (np.any(self.offset != 1) or np.any(self.offset_low))

    def check(self, extrema: Extrema) -> None:
        if not self.inverse:
            require_positive(extrema, self.offset, self.offset_low, "The logarithm")

    def forward(self, ops: Ops, x: Array, table: Table) -> Array:
        return _axis(ops, table, x).to_logs(ops, x) * ops.cast(table["gain"], x.dtype)

    def backward(self, ops: Ops, z: Array, table: Table, source: str, slack: Array) -> Array:
        gain = table["gain"]
        x = _axis(ops, table, z).from_logs(ops, z / ops.cast(gain, z.dtype))
        at_zero, width = _zero_band(ops, table["offset"], gain, source)
        return ops.pin(abs(z - at_zero) <= width, ops.xp.zeros_like(x), x)

    def slope_at(self, ops: Ops, x: Array, table: Table) -> Array:
        gain = table["gain"]
        if self.inverse:
            return ops.xp.exp(x / gain) / gain
        value = (x + table["offset"]) + table["offset_low"]
        return gain / ops.xp.where(value > 0, value, np.inf)

    def unbounded_quick_form(self, precision: np.dtype[Any], source: str) -> QuickForm:
        axis = LogAxis(self.offset, self.offset_low, *unit_anchor(self.offset, self.offset_low))
        steps = axis.steps(precision, self.inverse)
        reach = 80.0 if precision == FLOAT32 else 690.0  # Just inside the range of exp.
        if not self.inverse:
            # Towards the edge of the domain, log1p magnifies the rounding of x - anchor.
            trusted = axis.inputs_between(np.where(self.offset > 1, -2.0, -reach), reach, precision)
            return QuickForm([*steps, ("multiply", self.gain)], *trusted)
        factor = 1 / self.gain
        if precision == FLOAT32 and factor != 1:
            # The relative error of exp(z * factor) is its argument times the roundings in it. The
            # factors of bases 2 and 10 lose almost nothing in float32, so they may go twice as far.
            reach = 32 if abs(float(np.float32(factor)) / factor - 1) < 1.5e-8 else 16
        reach, pin = reach * abs(self.gain), None
        if np.any((self.offset > 0) & (self.offset < 1)):
            at_zero, width = _zero_band(Ops(np), self.offset, self.gain, source)
            pin = Pin(at_zero, 0.0, width)
        is_expm1 = factor == 1 and self.keeps_zeros()
        return QuickForm([("multiply", factor), *steps], -reach, reach, is_expm1, pinned=pin)


def _zero_band(ops: Ops, offset: Array, gain: Any, source: str) -> tuple[Array, Array]:
    """z at x = 0, and how far its roundings may move it. The inverse takes that band to zero.

    An offset of 1 needs no band, and above 1 it would exceed the tolerance. Their width is -1.
    """
    is_small = (offset > 0) & (offset < 1)
    depth = -ops.xp.log(ops.xp.where(is_small, offset, 1.0))
    rounding = rounding_of(source)
    width = (depth * rounding + min(rounding, rounding_of("float32"))) * abs(gain) / 2
    return -depth * gain, ops.xp.where(is_small, width, -1.0)


def _axis(ops: Ops, table: Table, x: Array) -> LogAxis:
    offset = table["offset"], table["offset_low"]
    return LogAxis(*ops.split(*offset, x), *ops.split(*unit_anchor(*offset), x))
