"""One pass over batches: each is read like any other input, then joined and summarised."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpuscale.costs import Cost
from gpuscale.errors import BadColumnError
from gpuscale.inputs.base import Data, InputOptions, with_name
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.placement import source_of
from gpuscale.inputs.readers import read
from gpuscale.inputs.sparse import Sparse
from gpuscale.sources.base import Op, Part, Source
from gpuscale.sources.pieces import row_count
from gpuscale.sources.streamed import merged
from gpuscale.streams.checksum import MODULUS, checksum
from gpuscale.streams.joining import RowBuffer
from gpuscale.streams.schema import Schema
from gpuscale.typing import Array

JOINED_VALUES = 1 << 22
"""Small batches are joined up to this size, since each call of a selection op costs much."""

ONE_PASS_JOINED_VALUES = 1 << 18
"""For extrema and moments: enough to hide the cost of a call, and few enough to stay in cache."""


def is_empty(batch: Any, options: InputOptions) -> bool:
    """Whether a batch has no rows. One with rows and no features is an error for its reader."""
    if hasattr(batch, "__dask_graph__") and batch.__dask_graph__() is not None:
        return False  # Its shape is lazy too, and its reader refuses it.
    if not hasattr(batch, "shape"):
        return isinstance(batch, Sized) and not len(batch)
    sizes = list(batch.shape)
    if len(sizes) > 1:
        del sizes[(1 if options.channel_axis is None else options.channel_axis) % len(sizes)]
    return 0 in sizes


@dataclass(frozen=True)
class PassResult:
    """An op's summary of some rows, and what identifies those rows."""

    summary: Any
    rows: int
    checksum: int
    on_gpu: bool
    schema: Schema | None = None

    def merge(self, other: "PassResult") -> "PassResult":
        # First, because summaries of different widths cannot be merged.
        schema = merged(self.schema, other.schema)
        return PassResult(
            self.summary.merge(other.summary),
            self.rows + other.rows,
            (self.checksum + other.checksum) % MODULUS,
            self.on_gpu or other.on_gpu,
            schema,
        )


@dataclass(frozen=True)
class Pass:
    """One op, to be applied to the user's batches. It pickles, for Dask's workers."""

    op: Op[Any]
    options: InputOptions
    cost: Cost
    is_first: bool

    def over(self, batches: Iterable[Any], shard: int, join: bool = True) -> PassResult | None:
        """None if there are no rows. `shard` numbers these batches among those read elsewhere."""
        joined_values = ONE_PASS_JOINED_VALUES if self.options.one_pass else JOINED_VALUES
        reducer = _Reducer(self, shard, joined_values if join else 0)
        try:
            for batch in batches:
                if not is_empty(batch, self.options):
                    reducer.add(read(batch, self.options))
            return reducer.finish()
        except BadColumnError as error:
            raise (with_name(error, reducer.latest) if reducer.latest else error) from None

    def summarise(self, position: tuple[int, ...], part: Part) -> PassResult:
        block = part.block
        summary = self.op(replace(part, position=position + part.position))
        # A fit of several passes is right only if they all see the same values.
        check = 0 if self.options.one_pass else checksum(block)
        return PassResult(summary, row_count(block), check, part.backend.name == "cuda")


class _Reducer:
    """The running result of a pass, and the small batches that wait to be summarised."""

    def __init__(self, one_pass: Pass, shard: int, joined_values: int) -> None:
        self._pass, self._shard, self._joined_values = one_pass, shard, joined_values
        self.latest: Data | None = None
        self._schema: Schema | None = None
        self._result: PassResult | None = None
        self._parts = 0
        self._waiting: tuple[RowBuffer, Data] | None = None
        """With a batch whose scope, which is its GPU and stream, the buffer is used in."""

    def add(self, data: Data) -> None:
        self.latest = data
        suspects = data.suspect_integers() if self._pass.is_first else {}
        self._schema = merged(self._schema, Schema.of(data, suspects))
        if isinstance(data, Dense):
            with data.scope():
                block = data.as_block(data.array)
            self._add_block(block, data)
        elif isinstance(data, Sparse) and not self._pass.options.one_pass:
            for block in data.dense_runs(JOINED_VALUES // 2):
                self._add_block(block, data)
        else:
            with data.scope():
                self._reduce(data.source(self._pass.cost))

    def finish(self) -> PassResult | None:
        self._flush()
        return self._result and replace(self._result, schema=self._schema)

    def _add_block(self, block: Array, data: Data) -> None:
        if 4 * block.size >= self._joined_values:
            self._reduce_block(block, data)
            return
        if not (self._waiting and self._waiting[0].suits(block)):
            self._flush()
            with data.scope():
                self._waiting = RowBuffer(block, self._joined_values), data
        buffer, _ = self._waiting
        if not buffer.has_room(block):
            self._flush()
        with data.scope():
            buffer.append(block)

    def _flush(self) -> None:
        if self._waiting and self._waiting[0].rows:
            buffer, data = self._waiting
            self._reduce_block(buffer.take(), data)

    def _reduce_block(self, block: Array, data: Data) -> None:
        with data.scope():
            self._reduce(source_of(block, None, self._pass.options.device, self._pass.cost))

    def _reduce(self, source: Source) -> None:
        summarise = partial(self._pass.summarise, (self._shard, self._parts))
        self._result = merged(self._result, source.reduce(summarise))
        self._parts += 1
