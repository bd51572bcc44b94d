"""What all streams share. They differ only in how they run a pass over their batches."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from gpuscale.costs import Cost
from gpuscale.errors import data_changed, no_samples
from gpuscale.inputs.base import Data
from gpuscale.inputs.integers import require_resolution
from gpuscale.sources.base import Op, S, Source
from gpuscale.sources.streamed import StreamedSource
from gpuscale.streams.passes import Pass, PassResult
from gpuscale.streams.schema import Schema


class Stream(Data):
    """Data that is never whole in memory. Its features may be known only after a first pass."""

    is_recomputed = True
    """Whether each pass makes the batches anew, so that their values could differ."""
    in_one_process = True
    """Whether summaries stay in this process, so that their size costs no traffic."""

    @abstractmethod
    def run(self, one_pass: Pass) -> PassResult | None:
        """The result of a pass over all batches, or None if they hold no rows."""

    def set_schema(self, schema: Schema) -> None:
        self.n_features, self.names = schema.n_features, schema.names
        self.other_labels, self.frame_columns = schema.other_labels, schema.frame_columns
        self.options = replace(self.options, columns=schema.columns)
        self.is_vector, self.is_sparse = schema.is_vector, schema.is_sparse

    def source(self, cost: Cost, sample_weight: Any = None) -> Source:
        if sample_weight is not None:
            raise TypeError("sample_weight needs X in memory. Use partial_fit on each batch.")
        return _BatchSource(self, cost)


class _BatchSource(StreamedSource):
    """Holds every pass to the rows that the first one saw."""

    def __init__(self, stream: Stream, cost: Cost) -> None:
        super().__init__(stream.in_one_process)
        self._stream, self._cost = stream, cost
        self._first: PassResult | None = None

    def reduce(self, op: Op[S]) -> S:
        first, options = self._first, self._stream.options
        if first and options.one_pass:
            raise RuntimeError(f"{options.estimator} declared one pass, and asks for a second.")
        # A fit of several passes is right only if they all see the same values.
        takes_checksum = self._stream.is_recomputed and not options.one_pass
        result = self._stream.run(Pass(op, options, self._cost, first is None, takes_checksum))
        rows = result.rows if result else 0
        if first and rows != first.rows:
            raise data_changed(f"{first.rows} rows, then {rows}")
        if result is None or result.schema is None:
            raise no_samples()
        if first is None:
            self._first, self.epsilon = result, result.schema.epsilon
            self.backend_name = "cuda" if result.on_gpu else "cpu"
            self._stream.set_schema(result.schema)
            require_resolution(result.schema.suspects)
        elif result.checksum != first.checksum:
            raise data_changed("the values differ")
        summary: S = result.summary
        return summary

    def _require_repeatable(self) -> None:
        Source.extrema(self)
