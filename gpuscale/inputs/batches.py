"""The argument of `fit_batches`: a re-iterable of batches, or a function that gives an iterator."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NoReturn

from gpuscale.costs import Cost
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.layout import Described
from gpuscale.inputs.streams import Pass, Stream, takes_one_pass
from gpuscale.maps import Map
from gpuscale.sources.base import Source
from gpuscale.sources.progress import Progress
from gpuscale.sources.ranks import Ranks

TRAY_VALUES = 1 << 22
"""Small batches are joined up to this size, since a pass of selection costs much per call."""

ONE_PASS_TRAY_VALUES = 1 << 18
"""Enough to hide the cost of a call, and few enough to stay in cache."""


def _is_array(value: Any) -> bool:
    """Whether a value is an array, tensor or frame of any library."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _features_of(batch: Any) -> Any:
    """The x of an (x, y)."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a mapping with the keys {list(batch)}. Pick the one to scale: "
            "fit_batches(lambda: (batch[key] for batch in loader))."
        )
    first = batch[0] if isinstance(batch, tuple | list) and batch else None
    if isinstance(first, Number):
        raise TypeError(
            "A batch is a list of numbers, which may be one row or one feature. For a list of "
            "rows call fit; give batches of one feature as 1-D arrays."
        )
    return first if _is_array(first) else batch


def _require_batches(batches: Any) -> None:
    if _is_array(batches):
        raise TypeError(
            f"fit_batches takes batches, not one {type(batches).__name__}: call fit, or pass [X]."
        )
    if not isinstance(batches, Iterable) or isinstance(batches, str | bytes | Mapping):
        raise TypeError(
            "fit_batches takes a DataLoader, a list of batches, or a function that returns an "
            f"iterator of batches. Got {type(batches).__name__}."
        )


class Batches(Stream):
    def __init__(self, original: Any, options: InputOptions, ranks: Ranks, progress: bool) -> None:
        super().__init__(original, options)
        self._is_function = callable(original) and not isinstance(original, Iterable)
        if not self._is_function:
            _require_batches(original)
        self._ranks = ranks
        self._progress = Progress(options.estimator, show=progress and ranks.rank == 0)

    def source(self, cost: Cost, sample_weight: Any = None) -> Source:
        if isinstance(self.original, Iterator) and not takes_one_pass(cost):
            raise TypeError(
                f"{self.options.estimator} reads the batches several times, and a one-shot "
                "generator or iterator can be read only once. Pass a list, a DataLoader, or a "
                "function that returns a new iterator."
            )
        return super().source(cost, sample_weight)

    def _run(self, one_pass: Pass) -> Described[Any] | None:
        batches = self.original() if self._is_function else self.original
        _require_batches(batches)
        tray_values = ONE_PASS_TRAY_VALUES if takes_one_pass(one_pass.cost) else TRAY_VALUES
        with self._progress.track(batches) as tracked:
            found = one_pass.over(map(_features_of, tracked), self._ranks.rank, tray_values)
        return self._ranks.merge(found)

    def apply(self, map: Map, copy: bool, check: bool) -> NoReturn:
        raise TypeError("Batches are for fitting: transform them one at a time.")
