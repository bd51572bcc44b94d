"""Dask arrays, frames and series: fitted where their blocks are, and transformed lazily."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuscale.backends.base import Flags
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.readers import read
from gpuscale.maps import Map
from gpuscale.streams.base import Stream
from gpuscale.streams.passes import Pass, PassResult, is_empty
from gpuscale.streams.schema import Schema
from gpuscale.streams.task_tree import TaskTree

BLOCK_VALUES = 1 << 25
"""Chunked columns are joined into blocks of no more values than this, where sizes are known."""


@dataclass(frozen=True)
class _BlockMap:
    """A transform as it stood when it was asked for, to be run on each block later."""

    map: Map
    options: InputOptions
    check: bool
    empty: Any
    """The result's meta: an array or a frame without rows."""

    def __str__(self) -> str:
        return "gpuscale"  # Dask names the tasks after this.

    def __call__(self, block: Any) -> Any:
        if is_empty(block, self.options):
            is_frame = hasattr(self.empty, "columns")
            return self.empty if is_frame else np.empty_like(self.empty, shape=block.shape)
        # Never in place: Dask may need the block again.
        result = read(block, self.options).transform(self.map, True, self.check)
        return result if hasattr(result, "columns") else result.astype(self.empty.dtype, copy=False)


class _Lazy(Stream):
    """A stand-in for a block tells the features and the result's type without computing any."""

    def __init__(self, original: Any, options: InputOptions, stand_in: Any) -> None:
        super().__init__(original, options)
        data = read(stand_in, replace(options, device="cpu"))
        assert isinstance(data, Dense)
        self.stand_in = data
        super().set_schema(Schema.of(data, {}))

    @abstractmethod
    def _blocks(self) -> list[Any]:
        """Delayed blocks of whole rows."""

    @cached_property
    def _tree(self) -> TaskTree:
        return TaskTree(self._blocks())

    def run(self, one_pass: Pass) -> PassResult | None:
        return self._tree.reduce(partial(one_pass.over, are_blocks=True))

    def set_schema(self, schema: Schema) -> None:
        if schema.n_features != self.n_features:
            raise ValueError(
                f"The Dask collection declares {self.n_features} features, but its blocks have "
                f"{schema.n_features}."
            )

    def lazy_frame(self, result: Any, columns: Callable[[], np.ndarray]) -> Any:
        import dask.dataframe

        if self.frame_columns is not None:
            return result
        table = result[:, None] if self.is_vector else result
        index = getattr(self.original, "index", None)
        return dask.dataframe.from_dask_array(table, list(columns()), index)


class DaskArray(_Lazy):
    def __init__(self, original: Any, options: InputOptions) -> None:
        shape = [1 if math.isnan(size) else size for size in original.shape]
        super().__init__(original, options, np.broadcast_to(np.zeros((), original.dtype), shape))
        axis = self.stand_in.axis
        self._rows = original
        if self.is_vector:
            return
        if math.isnan(original.shape[axis]):
            raise ValueError("The number of features is unknown: call X.compute_chunk_sizes().")
        if original.numblocks[axis] > 1:
            too_large = math.prod(original.chunksize) * original.numblocks[axis] > BLOCK_VALUES
            chunks = dict.fromkeys(range(original.ndim), "auto") if too_large else {}
            self._rows = original.rechunk({**chunks, axis: -1}, method="tasks")

    def _blocks(self) -> list[Any]:
        return list(self._rows.to_delayed().flat)

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        meta = self._rows._meta.astype(self.stand_in.result_dtype)
        block_map = _BlockMap(map, self.options, check, meta)
        return self._rows.map_blocks(block_map, meta=meta), Flags.NONE


class DaskFrame(_Lazy):
    def __init__(self, original: Any, options: InputOptions) -> None:
        super().__init__(original, options, original._meta_nonempty)

    def _blocks(self) -> list[Any]:
        columns = self.options.columns
        # Dask then reads only these columns from the files.
        frame = self.original if self.frame_columns is None else self.original[list(columns or ())]
        return list(frame.to_delayed())

    def apply(self, map: Map, copy: bool, check: bool) -> tuple[Any, Flags]:
        example, _ = self.stand_in.apply(map, True, False)
        meta = getattr(example, "iloc", example)[:0]
        block_map = _BlockMap(map, self.options, check, meta)
        result = self.original.map_partitions(block_map, meta=meta, enforce_metadata=False)
        return result, Flags.NONE
