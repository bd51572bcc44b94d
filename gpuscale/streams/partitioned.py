"""What lazy arrays and frames share: declared features, and a transform for each partition."""

from dataclasses import dataclass, replace
from typing import Any

from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.readers import read
from gpuscale.maps import Map
from gpuscale.streams.base import Stream
from gpuscale.streams.schema import Schema


@dataclass(frozen=True)
class PartitionTransform:
    """A transform as it stood when it was asked for, to be run on each partition later."""

    map: Map
    options: InputOptions
    check: bool

    def __call__(self, partition: Any) -> Any:
        # Never in place: the partition may be needed again.
        return read(partition, self.options).transform(self.map, copy=True, check=self.check)


class Partitioned(Stream):
    """A lazy collection. `example` is a made-up partition of its declared columns and dtypes.

    Reading and mapping the example tells the features and the type of the result, and raises
    what does not depend on the values, before any of the collection is computed.
    """

    def __init__(self, original: Any, options: InputOptions, example: Any) -> None:
        self._example = read(example, replace(options, device="cpu"))
        super().__init__(original, options)
        self.is_series = self._example.is_series
        super().set_schema(Schema.of(self._example, {}))

    @property
    def width(self) -> int:
        return self._example.width

    def set_schema(self, schema: Schema) -> None:
        if schema.n_features != self.n_features:
            raise ValueError(
                f"The lazy collection declares {self.n_features} features, but its partitions "
                f"have {schema.n_features}."
            )

    def _mapped_example(self, map: Map) -> Any:
        return self._example.apply(map, copy=True, check=False)[0]
