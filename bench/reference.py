"""The right answers for a few rows and columns, in float64 and without gpuscale.

A column's statistics are taken where the data is. Only the sampled rows go to the host.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import optimize, special

from bench.data import Input, generate, to_host
from bench.scalers import CLIP, COFACTOR, NORMAL_TAIL, PERCENTILES, QUANTILE_LEVELS

SAMPLED_ROWS = 128


class Column:
    """One feature's training values. Each method scales `x`, a host sample of that feature."""

    def __init__(self, source: Input, stored: Any) -> None:
        self.xp, self.dtype, self.rows = source.xp, stored.dtype, stored.size
        values = stored.astype(np.float64, order="C").ravel()
        self.values = values[~self.xp.isnan(values)] if source.kind == "nan" else values

    def standard(self, x: np.ndarray) -> Any:
        mean, deviation = _mean_and_deviation(self.values)
        return (x - mean) / deviation

    def min_max(self, x: np.ndarray) -> Any:
        lowest, highest = float(self.values.min()), float(self.values.max())
        return (x - lowest) / (highest - lowest)

    def max_abs(self, x: np.ndarray) -> Any:
        return x / float(abs(self.values).max())

    def log(self, x: np.ndarray) -> Any:
        return np.log1p(x)

    def robust(self, x: np.ndarray) -> Any:
        lower, median, upper = self._quantiles(self.values, np.array([0.25, 0.5, 0.75]))
        return (x - median) / (upper - lower)

    def mad(self, x: np.ndarray) -> Any:
        median = self._quantiles(self.values, np.array([0.5])).item()
        return (x - median) / self._quantiles(abs(self.values - median), np.array([0.5]))

    def box_cox(self, x: np.ndarray) -> Any:
        return self._power(x, lambda xp, values: (1.0, xp.log(values)))

    def yeo_johnson(self, x: np.ndarray) -> Any:
        return self._power(x, lambda xp, v: (1 - 2 * (v < 0).view(np.int8), xp.log1p(abs(v))))

    def quantile(self, x: np.ndarray) -> Any:
        levels = np.linspace(0, 1, min(QUANTILE_LEVELS, self.rows))
        table = self._quantiles(self.values, levels)
        if self.dtype.kind == "f":
            table = table.astype(self.dtype).astype(np.float64)
        # Interpolating from both ends gives a tied value the middle of its ranks.
        ranks = (np.interp(x, table, levels) + np.interp(-x, -table[::-1], levels[::-1])) / 2
        return np.select([x <= table[0], x >= table[-1]], [0, 1], ranks)

    def quantile_normal(self, x: np.ndarray) -> Any:
        return special.ndtri(self.quantile(x).clip(NORMAL_TAIL, 1 - NORMAL_TAIL))

    def clip(self, x: np.ndarray) -> Any:
        return self.standard(x).clip(-CLIP, CLIP)

    def soft_clip(self, x: np.ndarray) -> Any:
        z = self.robust(x)
        return CLIP * z / np.hypot(CLIP, z)

    def quantile_range(self, x: np.ndarray) -> Any:
        return np.interp(x, self._quantiles(self.values, np.array(PERCENTILES) / 100), [0, 1])

    def asinh(self, x: np.ndarray) -> Any:
        return np.arcsinh(x / COFACTOR)

    def _quantiles(self, values: Any, levels: np.ndarray) -> Any:
        position = levels * (values.size - 1)
        ranks = np.array([np.floor(position), np.ceil(position)], np.int64)
        below, above = to_host(self.xp.sort(values)[self.xp.asarray(ranks)])
        return below + (above - below) * (position - ranks[0])

    def _power(self, x: np.ndarray, sign_and_log: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
        def curve(xp: Any, sign: Any, log: Any, power: float) -> Any:
            # In place, since one column can be 8 GB.
            rate = sign * (float(power) - 1)
            rate += 1
            z = rate * log
            xp.expm1(z, out=z)
            z /= rate
            z *= sign
            return z

        sign, log = sign_and_log(self.xp, self.values)
        training_curve = partial(curve, self.xp, sign, log)
        mean_log = float((sign * log).sum()) / log.size

        def loss(power: float) -> Any:
            return np.log(_mean_and_deviation(training_curve(power))[1]) - power * mean_log

        best = optimize.minimize_scalar(loss, bounds=(-3, 4), options={"xatol": 1e-6}).x
        mean, deviation = _mean_and_deviation(training_curve(best))
        return (curve(np, *sign_and_log(np, x), best) - mean) / deviation


def _mean_and_deviation(values: Any) -> tuple[float, float]:
    # CuPy spreads `sum` over the whole card, but not `std`.
    mean = float(values.sum()) / values.size
    centered = values - mean
    centered *= centered
    return mean, (float(centered.sum()) / values.size) ** 0.5


def largest_error(found: np.ndarray, truth: np.ndarray) -> float:
    """Absolute up to 1, and relative above."""
    errors = abs(found - truth) / np.maximum(1, abs(truth))
    errors[np.isnan(found) & np.isnan(truth)] = 0
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


class Dataset:
    """An input's values, with what each scaler should make of them."""

    def __init__(self, source: Input, positive: bool) -> None:
        self.source = source
        self.values = self.training = generate(source, positive)
        if source.size == source.features:  # One row is only transformed.
            shape = (QUANTILE_LEVELS, *source.shape[1:])
            self.training = generate(replace(source, shape=shape), positive)
        self._columns = sorted({0, source.features - 1})
        self._scaled: dict[str, np.ndarray] = {}

    def error(self, result: Any, scaler: str | None) -> float:
        """The largest error of scaled values or, with no scaler, of restored ones."""
        if result.shape != self.source.shape:
            raise ValueError(f"The result has shape {result.shape}, not {self.source.shape}.")
        found = self._sample(result)[:, self._columns]
        truth = self._truth(scaler) if scaler else self._rows[:, self._columns]
        return largest_error(found, truth)

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._sample(self.values)

    def _by_feature(self, array: Any) -> Any:
        return self.source.xp.moveaxis(array, self.source.channel_axis, -1)

    def _sample(self, array: Any) -> np.ndarray:
        """Evenly spaced rows that end on the last, where an offset would overflow first."""
        view = self._by_feature(array)
        per_axis = round(SAMPLED_ROWS ** (1 / (view.ndim - 1)))
        steps = [(length, max(1, length // per_axis)) for length in view.shape[:-1]]
        rows = view[tuple(slice((length - 1) % step, None, step) for length, step in steps)]
        return to_host(rows).astype(np.float64).reshape(-1, self.source.features)

    def _truth(self, scaler: str) -> np.ndarray:
        if scaler not in self._scaled:
            columns = [self._scale_column(scaler, column) for column in self._columns]
            self._scaled[scaler] = np.column_stack(columns)
        return self._scaled[scaler]

    def _scale_column(self, scaler: str, column: int) -> Any:
        x = self._rows[:, column]
        if scaler == "normalizer":
            norms = np.linalg.norm(self._rows, axis=1)
            return x / np.where(norms == 0, 1, norms)
        training = Column(self.source, self._by_feature(self.training)[..., column])
        return getattr(training, scaler.replace("-", "_"))(x)
