"""The formulas under `jax.jit`, for rows without NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bench.data import Input
from bench.peers.formula import FormulaScaler, multiply_and_shift, no_statistics, shift_and_divide
from bench.peers.power import power_scaler
from bench.scalers import POWER


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = jax.jit(function)
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def _moments(X: Any) -> tuple[Any, Any]:
    return X.mean(axis=0), X.std(axis=0)


_RECIPES: dict[str, tuple[Any, ...]] = {
    "standard": (_moments, shift_and_divide, multiply_and_shift),
    "min-max": (
        lambda X: (X.min(axis=0), jnp.ptp(X, axis=0)),
        shift_and_divide,
        multiply_and_shift,
    ),
    "max-abs": (lambda X: (abs(X).max(axis=0),), jnp.divide, jnp.multiply),
    "normalizer": (no_statistics, lambda X: X / jnp.linalg.norm(X, axis=1, keepdims=True)),
    "log": (no_statistics, jnp.log1p, jnp.expm1),
}


def compiled(scaler: str, source: Input) -> FormulaScaler:
    if scaler in POWER:
        return power_scaler(jnp, scaler, _jit, _moments)
    return FormulaScaler(*map(_jit, _RECIPES[scaler]))
