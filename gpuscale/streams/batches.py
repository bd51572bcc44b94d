"""The argument of `fit_batches`: a re-iterable of batches, or a function that gives an iterator."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from gpuscale.inputs.base import InputOptions, is_instance
from gpuscale.maps import Map
from gpuscale.streams.base import Stream
from gpuscale.streams.communicator import Communicator
from gpuscale.streams.labels import is_array, without_labels
from gpuscale.streams.passes import Pass, PassResult
from gpuscale.streams.progress import Progress


def _is_collated(batches: Any) -> bool:
    """Whether this is a DataLoader that batches its samples with torch's default collate."""
    torch_data = sys.modules.get("torch.utils.data")
    collate = getattr(batches, "collate_fn", None)
    return torch_data is not None and collate is torch_data.default_collate


def _require_batches(batches: Any) -> None:
    if hasattr(batches, "npartitions") or is_instance(batches, "polars", "LazyFrame"):
        raise TypeError(f"Give a lazy {type(batches).__name__} to fit, which reads it in batches.")
    if is_array(batches):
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
        self.is_recomputed = type(original) not in (list, tuple)
        self._group, self.in_one_process = group, group.size == 1
        self._progress = Progress(options.estimator, show=progress and group.rank == 0)

    def run(self, one_pass: Pass) -> PassResult | None:
        is_function = callable(self.original) and not isinstance(self.original, Iterable)
        batches = self.original() if is_function else self.original
        _require_batches(batches)
        is_collated = _is_collated(batches)
        with self._progress.track(batches) as tracked:
            features = (without_labels(batch, self.options, is_collated) for batch in tracked)
            result = one_pass.over(features, self._group.rank)
        return self._group.merge(result)

    def apply(self, map: Map, copy: bool, check: bool) -> NoReturn:
        raise TypeError("Batches are for fitting: transform them one at a time.")
