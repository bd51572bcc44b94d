"""One contender with one scaler on one input: checked first, then timed."""

from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from bench import meters
from bench.contenders import Contender
from bench.data import CONTAINERS, Input
from bench.reference import Dataset
from bench.scalers import POWER

# These catch a wrong answer; the tests hold the accuracy. A lambda's error is magnified in the
# tails, as is the rounding of an inverse's input, and the peers sum in float32.
TOLERANCE, POWER_TOLERANCE, LOOSE_TOLERANCE = 2e-5, 1e-3, 2e-2
LONG_SECONDS = 1.0
"""A peer's call on the CPU that takes this long is timed once, since it has nothing to warm up."""


class WrongResultError(Exception):
    pass


def require_within(error: float, tolerance: float) -> None:
    if error > tolerance:
        raise WrongResultError(f"off by {error:.2g}, where {tolerance:.2g} is allowed")


class Trial:
    def __init__(self, contender: Contender, scaler: str, source: Input, data: Dataset) -> None:
        self.contender, self.scaler, self.source, self.data = contender, scaler, source, data
        self.container = CONTAINERS[source.container]
        wrap = partial(self.container.wrap, import_module(self.container.package))
        self.X, self.training = wrap(data.values), wrap(data.training)
        self.estimator = contender.build(scaler, source)
        self.is_fitted = False

    def measure(self, operation: str, duration: float) -> dict[str, float]:
        call = self._call(operation)
        start, is_peer = perf_counter(), self.contender.is_peer
        result, memory = (call(), {}) if is_peer else meters.with_memory(call, self.source)
        seconds = perf_counter() - start
        self.is_fitted = True
        if operation == "fit":
            result = self.estimator.transform(self.X)
        result = self.container.unwrap(self.source.xp, result)
        error = self.check(result, is_inverse=operation == "inverse")
        moved = self._bytes_moved(operation, result.nbytes)
        del result
        if operation != "enqueue":
            call = meters.waiting(call, self.source)
        warms_up = not is_peer or self.contender.compiles or self.source.memory == "device"
        if warms_up or seconds < LONG_SECONDS:
            seconds = meters.median_seconds(call, duration)
        return {"seconds": seconds, "bytes_moved": moved, "error": error, **memory}

    def check(self, result: Any, is_inverse: bool = False) -> float:
        error = self.data.error(result, None if is_inverse else self.scaler)
        if self.contender.is_peer or is_inverse:
            tolerance = LOOSE_TOLERANCE
        else:
            rounding = float(np.finfo(result.dtype).eps)
            tolerance = rounding + (POWER_TOLERANCE if self.scaler in POWER else TOLERANCE)
        if self.scaler not in self.contender.inexact:
            require_within(error, tolerance)
        return error

    def _call(self, operation: str) -> meters.Call:
        if operation in ("fit", "fit_transform"):
            return partial(getattr(self.estimator, operation), self.X)
        if not self.is_fitted:
            self.estimator.fit(self.training)
        if operation == "inverse":
            return partial(self.estimator.inverse_transform, self.estimator.transform(self.X))
        return partial(self.estimator.transform, self.X)

    def _bytes_moved(self, operation: str, written: int) -> int:
        """The least that the operation must read and write, were the input dense."""
        read = self.source.nbytes
        return {"fit": read, "fit_transform": 2 * read + written}.get(operation, read + written)
