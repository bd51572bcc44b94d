"""What selection asks of one pass over the rows, and the answer, which merges."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuscale.typing import Counts, Floats

SMALL_COLLECTION = 1 << 14
"""Collected values are joined up to this many, so that many small parts cost no more memory."""


def as_slice(positions: Counts) -> slice | Counts:
    """Ascending positions as a slice if they are adjacent, so that indexing copies nothing."""
    first, last = positions[[0, -1]].tolist()
    return slice(first, last + 1) if last - first < len(positions) else positions


@dataclass(frozen=True)
class Query:
    """Count the values up to each edge, and collect those in some cells.

    Cell k holds the values above edge k - 1 and up to edge k.
    """

    features: Counts
    """The ascending positions of the columns to read. The other arrays cover only these."""
    center: Floats | None
    """If given, the values are the float64 distances |x - center|."""
    edges: np.ndarray
    """(features, edges), ascending from -inf to inf, in the dtype that values are compared in."""
    bracket_edges: int = 0
    """If not 0, the finite edges come in brackets of so many, whose middle cells are collected."""

    @property
    def collected_cells(self) -> Counts:
        each = self.bracket_edges
        return np.arange(each // 2 + 1, self.edges.shape[1] - 1, each) if each else np.arange(0)

    @property
    def columns(self) -> slice | Counts:
        return as_slice(self.features)

    @property
    def owners(self) -> np.ndarray:
        """The places in `features`, in a dtype so narrow that NumPy sorts it by radix."""
        return np.arange(len(self.features), dtype=np.min_scalar_type(len(self.features)))


class Collected(NamedTuple):
    """Values in no order, but grouped by `owners`: their ascending places in `Query.features`."""

    owners: np.ndarray
    values: np.ndarray

    @classmethod
    def grouped(cls, owners: np.ndarray, values: np.ndarray) -> "Collected":
        order = owners.argsort(kind="stable")
        return cls(owners.take(order), values.take(order))

    def starts(self, features: int) -> list[int]:
        """Where each feature's values start, and where the last one's end."""
        owners = np.arange(features + 1, dtype=self.owners.dtype)
        starts: list[int] = self.owners.searchsorted(owners).tolist()
        return starts


@dataclass(frozen=True)
class Tally:
    """Arrays are (features, edges).

    A pass that collects may give mere bounds for `below` and `above`, except at the infinite
    edges, where they are the extremes.
    """

    count: Counts
    below: np.ndarray
    """The greatest value up to the edge, or -inf."""
    above: np.ndarray
    """The least value beyond the edge, or inf."""
    collected: tuple[Collected, ...]

    def may_hold_infinity(self) -> bool:
        largest = np.maximum(-self.above[:, 0], self.below[:, -1]).max()
        return bool(self.count[:, 0].any() or largest >= np.finfo(largest.dtype).max)

    def merge(self, other: "Tally") -> "Tally":
        pieces = self.collected + other.collected
        if len(pieces) > 1 and sum(len(piece.values) for piece in pieces[-2:]) < SMALL_COLLECTION:
            joined = map(np.concatenate, zip(*pieces[-2:], strict=True))
            pieces = (*pieces[:-2], Collected.grouped(*joined))
        below, above = np.maximum(self.below, other.below), np.minimum(self.above, other.above)
        return Tally(self.count + other.count, below, above, pieces)
