"""The steps of `formulas` that NumPy takes slowly when asked directly."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuscale.formulas import Ops, Picker
from gpuscale.typing import Array

FEW_VALUES = 2048
"""Up to here a call costs more than its arithmetic, so the direct way is the fastest."""


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"i{values.itemsize}")


def _bit_mask(condition: np.ndarray) -> np.ndarray:
    """All ones where the condition holds. np.where branches on every value, and mispredicts."""
    return np.negative(condition.view(np.int8))


def keep_where(condition: np.ndarray, values: np.ndarray) -> None:
    """Set the other values to zero, NaN included."""
    bits = _bits(values)
    bits &= _bit_mask(condition)


class NumpyOps(Ops):
    """Skips branches that no value takes, and remembers whether it refused a value."""

    def __init__(self) -> None:
        super().__init__(np)
        self.refused = False

    def expm1(self, t: Array) -> Array:
        if t.dtype != np.float32:
            return np.expm1(t)
        # Without AVX-512, float32 exp and tanh are vectorised but expm1 is not.
        result, half = np.exp(t), t * 0.5
        result += 1
        result *= np.tanh(half, out=half)
        return result

    def clip(self, x: Array, lowest: float, highest: float, out: Array = None) -> Array:
        return x.clip(lowest, highest, out=out)

    def may_hold(self, condition: Array) -> bool:
        return bool(np.count_nonzero(condition))

    def picker(self, condition: Array) -> Picker:
        taken = np.count_nonzero(condition)
        if taken in (0, condition.size):
            return lambda yes, no: yes if taken else no
        if condition.size <= FEW_VALUES:
            return super().picker(condition)
        mask = cache(lambda dtype: _bit_mask(condition).astype(dtype))

        def pick(yes: Array, no: Array) -> Array:
            difference = _bits(yes) ^ _bits(no)
            if difference.size < condition.size and not np.count_nonzero(difference):
                return no
            picked = difference & mask(difference.dtype)
            picked ^= _bits(no)
            return picked.view(no.dtype)

        return pick

    def choose(self, condition: Array, yes: Callable[[], Array], no: Callable[[], Array]) -> Array:
        taken = np.count_nonzero(condition)
        if taken in (0, condition.size):
            return yes() if taken else no()
        return super().choose(condition, yes, no)

    def refuse(self, outside: Array, x: Array) -> Array:
        if not self.may_hold(outside):
            return x
        self.refused = True
        return super().refuse(outside, x)


class TrialOps(NumpyOps):
    """For a first try in float32: notes the values to work out again in float64."""

    def __init__(self) -> None:
        super().__init__()
        self.doubts: list[np.ndarray] = []

    def doubt(self, condition: Callable[[], Array]) -> None:
        if np.count_nonzero(doubted := condition()):
            self.doubts.append(doubted)

    def refuse(self, outside: Array, x: Array) -> Array:
        self.doubt(lambda: outside)
        return x
