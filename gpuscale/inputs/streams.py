"""Data that is read a batch at a time: each is opened like any other input, then summarised."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from gpuscale.backends.arrays import beside, home_of, namespace
from gpuscale.costs import Cost
from gpuscale.errors import BadColumnError
from gpuscale.inputs.base import Data, InputOptions, with_name
from gpuscale.inputs.dense import Dense
from gpuscale.inputs.integers import require_resolution
from gpuscale.inputs.layout import Described, Layout
from gpuscale.inputs.placement import source_of
from gpuscale.inputs.readers import read
from gpuscale.inputs.sparse import Sparse
from gpuscale.sources.base import Op, Part, S, Source
from gpuscale.sources.cells import PIECE_VALUES
from gpuscale.sources.fingerprint import Checksum, fingerprint
from gpuscale.sources.pieces import copy_rows, row_count
from gpuscale.sources.streamed import StreamedSource, merged
from gpuscale.typing import Array

Scoped: TypeAlias = tuple[Data, Array | None]
"""A block, with a batch in whose scope it may be worked on."""


def takes_one_pass(cost: Cost) -> bool:
    return cost is Cost.LIGHT


def is_empty(batch: Any, options: InputOptions) -> bool:
    """Whether a batch has no rows. One with rows and no features is an error for its reader."""
    if not hasattr(batch, "shape"):
        return isinstance(batch, Sized) and not len(batch)
    sizes = list(batch.shape)
    if len(sizes) > 1:
        del sizes[(1 if options.channel_axis is None else options.channel_axis) % len(sizes)]
    return 0 in sizes


def _at(position: tuple[int, ...], op: Op[S], part: Part) -> S:
    return op(replace(part, position=position + part.position))


class _Tray:
    """Copies of small blocks of one kind, so that they cost one op rather than one each."""

    def __init__(self, first: Array, values: int) -> None:
        features = first.shape[1]
        with beside(first):
            self._buffer = namespace(first).empty((values // features, features), first.dtype)
        self._rows = 0
        self.add(first)

    def add(self, block: Array) -> bool:
        """False if the block is of another kind, or there is no room."""
        buffer, (outer, features, inner) = self._buffer, block.shape
        end = self._rows + row_count(block)
        alike = block.dtype == buffer.dtype and home_of(block) == home_of(buffer)
        if not alike or end > len(buffer):
            return False
        place = buffer[self._rows : end].reshape(outer, inner, features)
        copy_rows(place.transpose(0, 2, 1), block)
        self._rows = end
        return True

    @property
    def block(self) -> Array:
        return self._buffer[: self._rows, :, None]


@dataclass(frozen=True)
class Pass:
    """One op, to be applied to the user's batches. It pickles."""

    op: Op[Any]
    options: InputOptions
    cost: Cost
    is_first: bool

    def __call__(self, batch: Any, number: int) -> Described[Any] | None:
        return self.over([batch], number, tray_values=0)

    def over(self, batches: Iterable[Any], origin: int, tray_values: int) -> Described[Any] | None:
        """`origin` numbers this stream among others. Small batches are joined to `tray_values`."""
        layout: Layout | None = None
        latest: Data | None = None
        total = None

        def blocks() -> Iterator[Scoped]:
            nonlocal layout, latest
            for latest in self._open(batches):
                layout = merged(layout, self._layout_of(latest))
                for block in _blocks_of(latest, self.cost):
                    yield latest, block

        try:
            for number, (data, block) in enumerate(_joined(blocks(), tray_values)):
                with data.scope():
                    if block is None:
                        source = data.source(self.cost)
                    else:
                        source = source_of(block, None, self.options.device, self.cost)
                    total = merged(total, source.reduce(partial(_at, (origin, number), self.op)))
        except BadColumnError as error:
            raise (with_name(error, latest) if latest else error) from None
        return None if layout is None else Described(layout, total)

    def _open(self, batches: Iterable[Any]) -> Iterator[Data]:
        for batch in batches:
            if hasattr(batch, "__dask_graph__"):
                raise TypeError("A batch must be in memory. Give a Dask collection to fit instead.")
            if not is_empty(batch, self.options):
                yield read(batch, self.options)

    def _layout_of(self, data: Data) -> Layout:
        suspects = data.suspect_integers() if self.is_first else {}
        return replace(Layout.of(data), suspects=suspects)


def _blocks_of(data: Data, cost: Cost) -> Iterator[Array | None]:
    """None stands for a sparse batch that is summarised as it is."""
    if isinstance(data, Dense):
        with data.scope():
            block = data.as_block(data.array)
        yield block
    elif isinstance(data, Sparse) and not takes_one_pass(cost):
        yield from data.dense_runs(PIECE_VALUES)
    else:
        yield None


def _joined(blocks: Iterator[Scoped], tray_values: int) -> Iterator[Scoped]:
    pending: tuple[Data, _Tray] | None = None
    for data, block in blocks:
        if block is None or 4 * block.size >= tray_values:
            yield data, block
            continue
        with data.scope():
            if pending and pending[1].add(block):
                continue
        if pending:
            yield pending[0], pending[1].block
        with data.scope():
            pending = data, _Tray(block, tray_values)
    if pending:
        yield pending[0], pending[1].block


class Stream(Data):
    """Its features and their names are known once a pass has been made."""

    @abstractmethod
    def _run(self, one_pass: Pass) -> Described[Any] | None:
        """Apply a pass to all batches."""

    def _checksum(self, cost: Cost) -> Checksum:
        return fingerprint

    def _adopt(self, layout: Layout) -> None:
        self.n_features, self.names = layout.n_features, layout.names
        self.frame_columns = layout.frame_columns
        self.is_vector, self.is_sparse = layout.is_vector, layout.is_sparse

    def source(self, cost: Cost, sample_weight: Any = None) -> Source:
        if sample_weight is not None:
            raise TypeError("sample_weight needs X in memory. Use partial_fit on each batch.")
        is_first = True

        def visit(op: Op[S]) -> S | None:
            nonlocal is_first
            found: Described[S] | None = self._run(Pass(op, self.options, cost, is_first))
            if found is None:
                return None
            if is_first:
                self._adopt(found.layout)
                require_resolution(found.layout.suspects)
            is_first = False
            return found.summary

        return StreamedSource(visit, None if takes_one_pass(cost) else self._checksum(cost))
