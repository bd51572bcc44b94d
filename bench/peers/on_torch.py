"""The formulas in torch, eager and compiled, for rows without NaN or ties."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.data import Input
from bench.peers.formula import (
    FormulaScaler,
    call_module,
    multiply_and_shift,
    no_statistics,
    shift_and_divide,
)
from bench.peers.power import power_scaler
from bench.scalers import NORMAL_TAIL, POWER, QUANTILE_LEVELS


def _moments(X: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(X, dim=0, correction=0)
    return mean, variance.sqrt()


def _range(X: Tensor) -> tuple[Tensor, Tensor]:
    lowest, highest = torch.aminmax(X, dim=0)
    return lowest, highest - lowest


def _largest(X: Tensor) -> tuple[Tensor]:
    lowest, highest = torch.aminmax(X, dim=0)
    return (torch.maximum(-lowest, highest),)


def _quantiles(X: Tensor, count: int) -> Tensor:
    """Evenly spaced, from the minimum to the maximum. `torch.quantile` refuses large inputs."""
    ordered = X.sort(dim=0).values
    position = torch.linspace(0, len(X) - 1, count, dtype=torch.float64, device=X.device)
    weight = position.frac().to(X.dtype)[:, None]
    return ordered[position.long()].lerp(ordered[position.ceil().long()], weight)


def _quartiles(X: Tensor) -> tuple[Tensor, Tensor]:
    _, lower, median, upper, _ = _quantiles(X, 5)
    return median, upper - lower


def _median_and_mad(X: Tensor) -> tuple[Tensor, Tensor]:
    median = _quantiles(X, 3)[1]
    return median, _quantiles((X - median).abs(), 3)[1]


def _tables(X: Tensor) -> tuple[Tensor]:
    return (_quantiles(X, min(QUANTILE_LEVELS, len(X))).T.contiguous(),)


def _ranks(X: Tensor, tables: Tensor) -> Tensor:
    columns, last = X.T.contiguous(), tables.shape[1] - 1
    above = torch.searchsorted(tables, columns).clamp(1, last)
    low, high = tables.gather(1, above - 1), tables.gather(1, above)
    return ((above - 1 + (columns - low) / (high - low)) / last).clamp(0, 1).T


def _normal_scores(X: Tensor, tables: Tensor) -> Any:
    return torch.special.ndtri(_ranks(X, tables).clamp(NORMAL_TAIL, 1 - NORMAL_TAIL))


_RECIPES: dict[str, tuple[Any, ...]] = {
    "standard": (_moments, shift_and_divide, multiply_and_shift),
    "min-max": (_range, shift_and_divide, multiply_and_shift),
    "max-abs": (_largest, lambda X, largest: X / largest, lambda Z, largest: Z * largest),
    "normalizer": (no_statistics, lambda X: torch.nn.functional.normalize(X)),
    "log": (no_statistics, lambda X: X.log1p(), lambda Z: Z.expm1()),
    "robust": (_quartiles, shift_and_divide),
    "mad": (_median_and_mad, shift_and_divide),
    "quantile": (_tables, _ranks),
    "quantile-normal": (_tables, _normal_scores),
}


def _build(jit: Any, scaler: str) -> FormulaScaler:
    if scaler in POWER:
        return power_scaler(torch, scaler, jit, _moments)
    return FormulaScaler(*map(jit, _RECIPES[scaler]))


class _Module(torch.nn.Module):
    """A formula as users write it into a model, with its statistics in buffers."""

    def __init__(self, scaler: FormulaScaler) -> None:
        super().__init__()
        self.formula = scaler.formula
        self.names = [f"statistic_{index}" for index in range(len(scaler.fitted))]
        for name, statistic in zip(self.names, scaler.fitted, strict=True):
            self.register_buffer(name, statistic)

    def forward(self, X: Tensor) -> Any:
        return self.formula(X, *[getattr(self, name) for name in self.names])


def module(scaler: str, source: Input) -> FormulaScaler:
    return FormulaScaler(lambda X: (_Module(eager(scaler, source).fit(X)),), call_module)


def eager(scaler: str, source: Input) -> FormulaScaler:
    return _build(lambda function: function, scaler)


def compiled(scaler: str, source: Input) -> FormulaScaler:
    # After a few compilations of one function, torch would quietly run it uncompiled.
    torch.compiler.reset()
    return _build(partial(torch.compile, dynamic=False), scaler)
