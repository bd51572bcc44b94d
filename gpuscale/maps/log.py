"""The logarithm."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuscale.costs import Cost
from gpuscale.floats import FLOAT32
from gpuscale.formulas import Ops
from gpuscale.maps.base import Table, is_moderate
from gpuscale.maps.log_axis import LARGEST_EXPONENT, LogAxis, require_positive, unit_anchor
from gpuscale.maps.pointwise import Pointwise
from gpuscale.maps.quick import QuickForm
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
        return _axis(ops, table, z).from_logs(ops, z / ops.cast(table["gain"], z.dtype))

    def unbounded_quick_form(self, precision: np.dtype[Any], source: str) -> QuickForm:
        axis = LogAxis(self.offset, self.offset_low, *unit_anchor(self.offset, self.offset_low))
        steps = axis.steps(precision, self.inverse)
        reach = 80.0 if precision == FLOAT32 else 690.0  # Just inside the range of exp.
        if not self.inverse:
            # Towards the edge of the domain, log1p magnifies the rounding of x - anchor.
            trusted = axis.inputs_between(np.where(self.offset > 1, -2, -reach), reach, precision)
            return QuickForm([*steps, ("multiply", self.gain)], *trusted)
        if precision == FLOAT32 and self.gain != 1:
            reach = LARGEST_EXPONENT
        reach *= abs(self.gain)
        return QuickForm([("divide", self.gain), *steps], -reach, reach)


def _axis(ops: Ops, table: Table, x: Array) -> LogAxis:
    offset = table["offset"], table["offset_low"]
    return LogAxis(*ops.split(*offset, x), *ops.split(*unit_anchor(*offset), x))
