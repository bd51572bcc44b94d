"""The maps' formulas, once for NumPy and torch.

`table` holds the rows of `Map.table`, each shaped to broadcast against x, and x is in the
table's precision. No formula branches on values or writes to its arguments, and a branch that
is not taken stays finite, so torch can differentiate, compile and export them. Augmented
assignments keep NumPy's temporaries few; `out` may be x itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpuscale.maps import NORMAL_LIMIT, NORMAL_TAIL
from gpuscale.typing import Array

Table: TypeAlias = Sequence[Array]
Picker: TypeAlias = Callable[[Array, Array], Array]

# Ratios are followed this far either side of 1, which float32 holds at full precision.
_FAR_RATIO = 1e30
_FAR_LOG = 69.0

# exp magnifies its argument's rounding by the argument. Float32 can afford this much.
_STEEP_EXPONENT = 22.0

# ndtri(p) / (2p - 1) as a ratio of polynomials in -log(p (1 - p)), highest power first:
# a minimax fit for p >= NORMAL_TAIL / 2, with a relative error of 2.3e-7.
_SCORE_ABOVE = (0.08727813273, 8.563599248, 62.33462194, 481.2923829, 2351.735334, 6179.12818)
_SCORE_BELOW = (1.0, 19.75382534, 180.9343423, 469.4900422, 7372.700166)


class Ops:
    """An array namespace, with the steps that a backend may have a faster way to take."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def expm1(self, t: Array) -> Array:
        return self.xp.expm1(t)

    def clip(self, x: Array, lowest: float, highest: float, out: Array = None) -> Array:
        return self.xp.clip(x, lowest, highest, out=out)

    def may_hold(self, condition: Array) -> bool:
        """False only where a backend has seen that the condition holds for no value."""
        return True

    def picker(self, condition: Array) -> Picker:
        """`where`, for a condition that picks from several pairs."""
        return lambda yes, no: self.xp.where(condition, yes, no)

    def choose(self, condition: Array, yes: Callable[[], Array], no: Callable[[], Array]) -> Array:
        """`where`, for branches that need not be worked out unless they are taken."""
        return self.picker(condition)(yes(), no())

    def refuse(self, outside: Array, x: Array) -> Array:
        """NaN where x is outside a domain."""
        return self.xp.where(outside, math.nan, x)

    def doubt(self, condition: Callable[[], Array]) -> None:
        """Told where a formula magnifies float32's roundings, for a backend that can retry."""


def affine(
    ops: Ops,
    x: Array,
    table: Table,
    span: float = 1.0,
    bias: float = 0.0,
    clip: tuple[float, float] | None = None,
    out: Array = None,
) -> Array:
    """`maps.Affine`. Each row but the scale may be None where it would change nothing."""
    shrink, center, center_low, scale = table
    if shrink is not None:
        x = ops.xp.multiply(x, shrink, out=out)
    if center is not None:
        x = ops.xp.subtract(x, center, out=out)
    if center_low is not None:
        x = ops.xp.subtract(x, center_low, out=out)
    z = ops.xp.divide(x, scale, out=out)
    if span != 1:
        z *= span
    if bias != 0:
        z += bias
    return z if clip is None else ops.clip(z, *clip, out=out)


def affine_inverse(
    ops: Ops, z: Array, table: Table, span: float = 1.0, bias: float = 0.0, out: Array = None
) -> Array:
    shrink, center, center_low, scale = table
    if bias != 0:
        z = ops.xp.subtract(z, bias, out=out)
    if span != 1:
        z = ops.xp.divide(z, span, out=out)
    x = ops.xp.multiply(z, scale, out=out)
    if center_low is not None:
        x += center_low
    if center is not None:
        x += center
    if shrink is not None:
        x /= shrink
    return x


def _log_near_one(ops: Ops, value: Array, excess: Array) -> Array:
    """log(value), corrected by `excess`: value - 1 with the digits that value has lost.

    That is as accurate as log1p, which NumPy does not vectorise everywhere and ONNX lacks.
    """
    lost = 1 - value
    lost += excess
    lost /= ops.clip(value, 1, math.inf)
    lost += ops.xp.log(value)
    return lost


def log_ratio(ops: Ops, value: Array, gap: Array, base: Array = None) -> Array:
    """log(value / base), accurate near zero through `gap`, which is value - base.

    A base of None is 1. A value at or below zero is refused.
    """
    ratio, excess = (value, gap) if base is None else (value / base, gap / base)
    u = _log_near_one(
        ops, ops.clip(ratio, 1 / _FAR_RATIO, _FAR_RATIO), ops.clip(excess, -2, _FAR_RATIO)
    )

    def from_two_logs() -> Array:
        far = ops.xp.log(ops.refuse(value <= 0, value))
        return far if base is None else far - ops.xp.log(base)

    return ops.choose(abs(u) > _FAR_LOG, from_two_logs, lambda: u)


def _to_logs(ops: Ops, a: Array, origin: Table, base: Array = None) -> Array:
    """u = log((a + offset) / base), where base is anchor + offset."""
    offset, offset_low, anchor, anchor_low = origin
    value, gap = a + offset, a - anchor
    value += offset_low
    gap -= anchor_low
    return log_ratio(ops, value, gap, base)


def _from_logs(ops: Ops, u: Array, origin: Table, base: Array = None) -> Array:
    """The inverse of `_to_logs`, measured from whichever of its two origins cancels less."""
    offset, offset_low, anchor, anchor_low = origin
    ops.doubt(lambda: abs(u) > _STEEP_EXPONENT)

    def from_offset() -> Array:
        if base is None:
            a = ops.xp.exp(u) - offset_low
        else:
            # In two steps: exp(u) can be out of range where its product with base is not.
            root = ops.xp.exp(u * 0.5)
            a = root * base
            a *= root
            a -= offset_low
        a -= offset
        return a

    def from_anchor() -> Array:
        a = (ops.expm1(u) if base is None else ops.expm1(u) * base) + anchor_low
        a += anchor
        return a

    return ops.choose(abs(offset) < abs(anchor), from_offset, from_anchor)


def log(ops: Ops, x: Array, table: Table) -> Array:
    """`maps.Log`."""
    return _to_logs(ops, x, table[:4]) * table[4]


def log_inverse(ops: Ops, z: Array, table: Table) -> Array:
    return _from_logs(ops, z / table[4], table[:4])


def _over_rate(ops: Ops, curve: Callable[[Array], Array], x: Array, rate: Array) -> Array:
    """curve(rate * x) / rate, which tends to x as the rate goes to zero."""
    flat = rate == 0
    return ops.choose(flat, lambda: x, lambda: curve(x * rate) / (rate + flat))


def _side(table: Table, pick: Picker | None) -> Table:
    """Each value's anchor, anchor_low, base, rate, gain and bias."""
    return table[3:] if pick is None else list(map(pick, table[9:], table[3:9]))


def power(ops: Ops, x: Array, table: Table) -> Array:
    """`maps.Power`."""
    pick = ops.picker(x < 0) if len(table) > 9 else None
    anchor, anchor_low, base, rate, gain, bias = _side(table, pick)
    # Not abs(x), whose slope at zero is zero.
    a = x if pick is None else pick(-x, x)
    u = _to_logs(ops, a, (table[0], table[1], anchor, anchor_low), base)

    def expm1(t: Array) -> Array:
        ops.doubt(lambda: t > _STEEP_EXPONENT)
        return ops.expm1(t)

    z = _over_rate(ops, expm1, u, rate)
    z *= gain
    z += bias
    return z


def power_inverse(ops: Ops, z: Array, table: Table, edge_bits: int) -> Array:
    """See `maps.edge_bits` for the values that count as on the edge of the domain."""
    pick = ops.picker(z < table[2]) if len(table) > 9 else None
    anchor, anchor_low, base, rate, gain, bias = _side(table, pick)
    w = z - bias
    w /= gain
    growth = w * rate
    # Towards the asymptote, the roundings of w are magnified by 1 / (1 + growth).
    ops.doubt(lambda: abs(w) + abs(bias / gain) > _STEEP_EXPONENT * (1 + growth))
    past = growth <= -1
    within = ops.choose(past, lambda: ops.xp.zeros_like(z), lambda: w)

    def log1p(t: Array) -> Array:
        # Short of infinity, which would spoil the correction.
        t = ops.clip(t, -1, ops.xp.finfo(t.dtype).max)
        return _log_near_one(ops, t + 1, t)

    def edge() -> Array:
        slack = (1 + abs(rate * bias / gain)) * 2.0**-edge_bits
        outside = past & ((rate < 0) | (growth + 1 < -slack))
        return ops.refuse(outside, ops.xp.zeros_like(z) - (table[0] if pick is None else 0))

    u = _over_rate(ops, log1p, within, rate)
    inside = _from_logs(ops, u, (table[0], table[1], anchor, anchor_low), base)
    a = ops.choose(past, edge, lambda: inside)
    return a if pick is None else pick(-a, a)


def rank_between(
    ops: Ops, x: Array, lower: Array, upper: Array, rank: Array, last: int | None
) -> tuple[Array, Array]:
    """How far x's rank is from 0 and, if it is given, from `last`: each accurate near its own end.

    x lies between two distinct quantiles, and `rank` is the rank of the lower.
    """
    gap = upper - lower
    if ops.may_hold(overflows := ops.xp.isinf(gap)):
        pick = ops.picker(overflows)
        x, lower, upper = (pick(value * 0.5, value) for value in (x, lower, upper))
        gap = upper - lower
    below = x - lower
    below /= gap
    below += rank
    if last is None:
        return below, None
    above = upper - x
    above /= gap
    above += (last - 1) - rank
    return below, above


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def normal_score(ops: Ops, below: Array, above: Array, last: int, out: Array = None) -> Array:
    """The normal score of `rank_between`'s result, to float32's accuracy."""
    spread = below * above
    spread /= last * last
    depth = -ops.xp.log(ops.clip(spread, NORMAL_TAIL / 2, 1))
    z = below - above
    z /= last
    z *= polynomial(depth, _SCORE_ABOVE)
    z /= polynomial(depth, _SCORE_BELOW)
    return ops.clip(z, -NORMAL_LIMIT, NORMAL_LIMIT, out=out)


def blend(ops: Ops, lower: Array, upper: Array, fraction: Array) -> Array:
    """The point that far from one quantile to the next; exactly the value where they are tied."""
    gap = upper - lower
    return ops.choose(
        ops.xp.isinf(gap),
        lambda: lower * (1 - fraction) + upper * fraction,
        lambda: lower + gap * fraction,
    )


def unit_norm(ops: Ops, x: Array, norm: str, axis: int) -> Array:
    """`maps.UnitNorm`. Rows are first scaled to a peak of 1, so no sum is out of range."""
    largest = ops.xp.amax(abs(x), axis=axis, keepdims=True)
    zero = largest == 0
    z = x / (largest + zero)
    if norm == "max":
        return z
    total = ops.xp.sum(abs(z) if norm == "l1" else z * z, axis=axis, keepdims=True) + zero
    return z / (total if norm == "l1" else ops.xp.sqrt(total))
