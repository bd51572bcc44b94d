"""The kinds of numeric field in a saved scaler, and the checks on each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuscale.io.text import NON_FINITE


class Range(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], np.ndarray]


# NaN is the statistic of a column that had no values.
ANY = Range("a number", lambda x: np.ones(x.shape, bool))
FINITE = Range("finite", np.isfinite)
LOCATION = Range("finite or NaN", lambda x: ~np.isinf(x))
SIZE = Range("at least 0, or NaN", lambda x: ~(x < 0))
POSITIVE = Range("positive or NaN", lambda x: ~(x <= 0))
SCALE = Range("positive and finite, or NaN", lambda x: ~(x <= 0) & ~np.isinf(x))
COUNT = Range("finite and at least 0", lambda x: np.isfinite(x) & (x >= 0))


@dataclass(frozen=True)
class Field:
    """One number for each feature, or rows of them, or null."""

    attribute: str | None
    """Where the scaler keeps it. None leaves that to the schema's functions."""
    range: Range
    needed: bool | str = False
    """Whether it may not be null, or the parameter that decides so."""
    is_table: bool = False
    nan_only_with: str | None = None
    """A field that must be NaN, if it is given, wherever this one is."""

    def parse(self, name: str, value: Any, features: int) -> Any:
        """The checked array for a JSON value, or for an array about to be saved."""
        if self.range is COUNT and type(value) in (int, float):
            return self.parse(name, [value], 1)[0]
        rows = value if self.is_table else [value]
        if not (_is_list(rows) and all(_is_list(row) and len(row) == features for row in rows)):
            shape = "rows of " * self.is_table
            raise ValueError(f"{name!r} must be a list of {shape}{features} numbers")
        array = value if isinstance(value, np.ndarray) else self._numbers(name, rows)
        outside = ~self.range.holds(array)
        if outside.any():
            raise ValueError(f"{name!r} must be {self.range.words}, not {array[outside][0]}")
        return array

    def _numbers(self, name: str, rows: list[list[Any]]) -> np.ndarray:
        types = {kind for row in rows for kind in set(map(type, row))}
        if not types <= {int, float}:
            for item in (item for row in rows for item in row):
                if type(item) not in (int, float) and item not in NON_FINITE.values():
                    raise ValueError(f"{name!r} holds {item!r:.40}, which is not a number")
        table = np.array(rows, np.int64 if self.range is COUNT and types == {int} else np.float64)
        return table if self.is_table else np.asarray(table[0])


class Switch(Field):
    """True or false, for all features together."""

    def parse(self, name: str, value: Any, features: int) -> bool:
        if not isinstance(value, bool):
            raise ValueError(f"{name!r} must be true or false")
        return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) > 0
