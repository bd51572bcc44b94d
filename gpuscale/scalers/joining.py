"""One fit or summary of all columns, from those of some columns each."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuscale.typing import Counts


class Joiner:
    """Threads add their parts as they find them, while those are in cache.

    A part is an array that ends in its columns, one number for them all, None for NaN, or a dict
    or dataclass of such.
    """

    def __init__(self, width: int) -> None:
        self._width, self._lock = width, threading.Lock()
        self._kind: Any = None
        self._members: dict[str, Joiner] = {}
        self._array: np.ndarray | None = None
        self._shared: list[tuple[Counts | slice, Any]] = []

    def add(self, numbers: Counts | slice, part: Any) -> None:
        if isinstance(part, dict) or dataclasses.is_dataclass(part):
            self._kind = type(part)
            for name, member in (part if isinstance(part, dict) else _fields_of(part)).items():
                self._members.setdefault(name, Joiner(self._width)).add(numbers, member)
        elif np.ndim(part):
            self._like(part).T[numbers] = part.T
        else:
            self._shared.append((numbers, part))

    def _like(self, part: np.ndarray) -> np.ndarray:
        with self._lock:
            if self._array is None:
                self._array = np.empty((*part.shape[:-1], self._width), part.dtype)
            return self._array

    def result(self) -> Any:
        if self._kind:
            return self._kind(**{name: each.result() for name, each in self._members.items()})
        values = [np.nan if value is None else value for _, value in self._shared]
        if self._array is None:
            first = values[0]
            if all(value == first or (value != value and first != first) for value in values):
                return self._shared[0][1]
        for (numbers, _), value in zip(self._shared, values, strict=True):
            self._like(np.array([value]))[..., numbers] = value
        return self._array


def join(parts: Iterable[tuple[Counts | slice, Any]], width: int) -> Any:
    joiner = Joiner(width)
    for numbers, part in parts:
        joiner.add(numbers, part)
    return joiner.result()


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
