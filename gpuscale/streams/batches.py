"""The argument of `fit_batches`: a re-iterable of batches, or a function that gives an iterator."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NoReturn

from gpuscale.inputs.base import InputOptions
from gpuscale.maps import Map
from gpuscale.streams.base import Stream
from gpuscale.streams.communicator import Communicator
from gpuscale.streams.passes import Pass, PassResult
from gpuscale.streams.progress import Progress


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
    def __init__(
        self, original: Any, options: InputOptions, group: Communicator, progress: bool
    ) -> None:
        super().__init__(original, options)
        if isinstance(original, Iterator) and not options.one_pass:
            raise TypeError(
                f"{options.estimator} reads the batches several times, and a one-shot "
                "generator or iterator can be read only once. Pass a list, a DataLoader, or a "
                "function that returns a new iterator."
            )
        self._group = group
        self._progress = Progress(options.estimator, show=progress and group.rank == 0)

    def run(self, one_pass: Pass) -> PassResult | None:
        is_function = callable(self.original) and not isinstance(self.original, Iterable)
        batches = self.original() if is_function else self.original
        _require_batches(batches)
        with self._progress.track(batches) as tracked:
            result = one_pass.over(map(_features_of, tracked), self._group.rank)
        return self._group.merge(result)

    def apply(self, map: Map, copy: bool, check: bool) -> NoReturn:
        raise TypeError("Batches are for fitting: transform them one at a time.")
