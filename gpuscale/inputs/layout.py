"""What the batches of one data set must agree on, beside the summary of their values."""

from dataclasses import dataclass, field, replace
from typing import Generic

import numpy as np

from gpuscale.inputs.base import Data
from gpuscale.inputs.integers import Suspects, merge_suspects
from gpuscale.sources.base import S


@dataclass(frozen=True)
class Layout:
    n_features: int
    names: np.ndarray | None
    frame_columns: np.ndarray | None
    is_vector: bool
    is_sparse: bool
    suspects: Suspects = field(default_factory=dict)

    @classmethod
    def of(cls, data: Data) -> "Layout":
        return cls(data.n_features, data.names, data.frame_columns, data.is_vector, data.is_sparse)

    def merge(self, other: "Layout") -> "Layout":
        if self.n_features != other.n_features:
            raise ValueError(
                f"The batches differ in width: one has {self.n_features} features and a later one "
                f"has {other.n_features}."
            )
        if (self.frame_columns is None) != (other.frame_columns is None):
            raise ValueError("The 'columns' parameter needs every batch to be a frame.")
        names = self.names
        if names is not None and other.names is not None and (names != other.names).any():
            column = int(np.argmax(names != other.names))
            raise ValueError(
                f"The batches differ in their feature names or their order: column {column} is "
                f"{names[column]!r} in one and {other.names[column]!r} in a later one."
            )
        suspects = merge_suspects(self.suspects, other.suspects)
        return replace(other if names is None else self, suspects=suspects)


@dataclass(frozen=True)
class Described(Generic[S]):
    layout: Layout
    summary: S

    def merge(self, other: "Described[S]") -> "Described[S]":
        return Described(self.layout.merge(other.layout), self.summary.merge(other.summary))
