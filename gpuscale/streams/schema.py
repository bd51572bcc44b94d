"""What the batches of one data set must agree on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuscale.inputs.base import Data
from gpuscale.inputs.column_order import require_unmoved
from gpuscale.inputs.integers import Suspects, merge_suspects
from gpuscale.typing import Floats


@dataclass(frozen=True)
class Schema:
    """The attributes of `Data` that describe its features."""

    n_features: int
    names: np.ndarray | None
    other_labels: list[Any] | None
    frame_columns: np.ndarray | None
    columns: tuple[Any, ...] | None
    """The `columns` option, with the names that a selector has picked."""
    epsilon: Floats | float
    is_vector: bool
    is_sparse: bool
    suspects: Suspects

    @classmethod
    def of(cls, data: Data, suspects: Suspects) -> "Schema":
        labels = data.names, data.other_labels, data.frame_columns, data.options.columns
        return cls(data.n_features, *labels, data.epsilon, data.is_vector, data.is_sparse, suspects)

    def merge(self, other: "Schema") -> "Schema":
        if self.n_features != other.n_features:
            raise ValueError(
                f"The batches differ in width: one has {self.n_features} features and a later one "
                f"has {other.n_features}."
            )
        if (self.frame_columns is None) != (other.frame_columns is None):
            raise ValueError("The 'columns' parameter needs every batch to be a frame.")
        require_unmoved(self.other_labels, other.other_labels)
        names = self.names
        if names is not None and other.names is not None and (names != other.names).any():
            column = int(np.argmax(names != other.names))
            raise ValueError(
                f"The batches differ in their feature names or their order: column {column} is "
                f"{names[column]!r} in one and {other.names[column]!r} in a later one."
            )
        if self.columns != other.columns:
            raise ValueError(
                f"The 'columns' selector picks {self.columns} from the batches of one process, and "
                f"{other.columns} from those of another. List the columns by name."
            )
        return replace(
            other if names is None and other.names is not None else self,
            epsilon=np.maximum(self.epsilon, other.epsilon),
            suspects=merge_suspects(self.suspects, other.suspects),
        )
