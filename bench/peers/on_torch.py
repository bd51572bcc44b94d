"""The formulas in torch, eager and compiled, for rows without NaN or ties."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.data import Input
from bench.peers.formula import FormulaScaler, call_module, no_statistics, shift_and_divide
from bench.scalers import NORMAL_TAIL, QUANTILE_LEVELS

GOLDEN = (5**0.5 - 1) / 2
SEARCH_STEPS = 24
"""Narrows lambda from (-3, 4) to 1e-4, about what a float32 likelihood can tell apart."""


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


def _box_cox(X: Tensor, power: Tensor) -> Tensor:
    return torch.expm1(power * X.log()) / power


def _yeo_johnson(X: Tensor, power: Tensor) -> Tensor:
    rate = torch.where(X >= 0, power, 2 - power)
    return X.sign() * torch.expm1(rate * X.abs().log1p()) / rate


def _golden_section(loss: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """Every column's minimum at once, for one evaluation a step."""
    near, far = torch.full_like(like, -3), torch.full_like(like, 4)
    best = far.lerp(near, GOLDEN)
    least = loss(best)
    for _ in range(SEARCH_STEPS):
        probe = far.lerp(best, GOLDEN)
        value = loss(probe)
        better = value < least
        near, far = torch.where(better, best, probe), torch.where(better, far, near)
        best, least = torch.where(better, probe, best), torch.minimum(value, least)
    return best


def _power(curve: Callable[..., Tensor], log: Callable[..., Tensor], jit: Any) -> FormulaScaler:
    curve_moments = jit(lambda X, power: _moments(curve(X, power)))

    def statistics(X: Tensor) -> tuple[Tensor, ...]:
        mean_log = log(X).mean(dim=0)
        best = _golden_section(lambda p: curve_moments(X, p)[1].log() - p * mean_log, mean_log)
        return best, *curve_moments(X, best)

    def formula(X: Tensor, power: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
        return (curve(X, power) - mean) / deviation

    return FormulaScaler(statistics, jit(formula))


_CURVES: dict[str, tuple[Any, Any]] = {
    "box-cox": (_box_cox, torch.log),
    "yeo-johnson": (_yeo_johnson, lambda X: X.sign() * X.abs().log1p()),
}
_RECIPES: dict[str, tuple[Any, Any]] = {
    "standard": (_moments, shift_and_divide),
    "min-max": (_range, shift_and_divide),
    "max-abs": (_largest, lambda X, largest: X / largest),
    "normalizer": (no_statistics, lambda X: torch.nn.functional.normalize(X)),
    "log": (no_statistics, lambda X: X.log1p()),
    "robust": (_quartiles, shift_and_divide),
    "mad": (_median_and_mad, shift_and_divide),
    "quantile": (_tables, _ranks),
    "quantile-normal": (_tables, _normal_scores),
}


def _build(jit: Any, scaler: str, source: Input) -> FormulaScaler:
    if scaler in _CURVES:
        return _power(*_CURVES[scaler], jit)
    statistics, formula = _RECIPES[scaler]
    return FormulaScaler(jit(statistics), jit(formula))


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


eager = partial(_build, lambda function: function)
compiled = partial(_build, partial(torch.compile, dynamic=False))
