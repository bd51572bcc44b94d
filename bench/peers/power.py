"""Box-Cox and Yeo-Johnson in torch or JAX, either of which is `xp`, for rows without NaN."""

from collections.abc import Callable
from typing import Any

from bench.peers.formula import FormulaScaler

GOLDEN = (5**0.5 - 1) / 2
SEARCH_STEPS = 24
"""Narrows lambda from (-3, 4) to 1e-4, about what a float32 likelihood can tell apart."""


def _golden_section(xp: Any, loss: Callable[[Any], Any], like: Any) -> Any:
    """Every column's minimum at once, for one evaluation a step."""
    near, far = xp.full_like(like, -3), xp.full_like(like, 4)
    best = far + GOLDEN * (near - far)
    least = loss(best)
    for _ in range(SEARCH_STEPS):
        probe = far + GOLDEN * (best - far)
        value = loss(probe)
        better = value < least
        near, far = xp.where(better, best, probe), xp.where(better, far, near)
        best, least = xp.where(better, probe, best), xp.minimum(value, least)
    return best


def power_scaler(xp: Any, scaler: str, jit: Any, moments: Callable[[Any], Any]) -> FormulaScaler:
    def log(X: Any) -> Any:
        return xp.log(X) if scaler == "box-cox" else xp.sign(X) * xp.log1p(abs(X))

    def curve(X: Any, power: Any) -> Any:
        if scaler == "box-cox":
            return xp.expm1(power * xp.log(X)) / power
        rate = xp.where(X >= 0, power, 2 - power)
        return xp.sign(X) * xp.expm1(rate * xp.log1p(abs(X))) / rate

    def inverse(Z: Any, power: Any, mean: Any, deviation: Any) -> Any:
        Y = Z * deviation + mean
        if scaler == "box-cox":
            return xp.exp(xp.log1p(power * Y) / power)
        rate = xp.where(Y >= 0, power, 2 - power)
        return xp.sign(Y) * xp.expm1(xp.log1p(rate * abs(Y)) / rate)

    def formula(X: Any, power: Any, mean: Any, deviation: Any) -> Any:
        return (curve(X, power) - mean) / deviation

    curve_moments = jit(lambda X, power: moments(curve(X, power)))

    def statistics(X: Any) -> tuple[Any, ...]:
        mean_log = log(X).mean(0)
        best = _golden_section(
            xp, lambda p: xp.log(curve_moments(X, p)[1]) - p * mean_log, mean_log
        )
        return best, *curve_moments(X, best)

    return FormulaScaler(statistics, jit(formula), jit(inverse))
