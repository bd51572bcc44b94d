"""A scaler made of two functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self


@dataclass
class FormulaScaler:
    """`statistics(X)` returns the arguments that follow X in `formula` and `inverse`."""

    statistics: Callable[[Any], tuple[Any, ...]]
    formula: Callable[..., Any]
    inverse: Any = None

    def fit(self, X: Any) -> Self:
        self.fitted = self.statistics(X)
        return self

    def transform(self, X: Any) -> Any:
        return self.formula(X, *self.fitted)

    def inverse_transform(self, Z: Any) -> Any:
        return self.inverse(Z, *self.fitted)

    def fit_transform(self, X: Any) -> Any:
        return self.fit(X).transform(X)


def no_statistics(X: Any) -> tuple[()]:
    return ()


def call_module(X: Any, module: Any) -> Any:
    return module(X)


def shift_and_divide(X: Any, center: Any, scale: Any) -> Any:
    return (X - center) / scale


def multiply_and_shift(Z: Any, center: Any, scale: Any) -> Any:
    return Z * scale + center
