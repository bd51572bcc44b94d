"""A first look at rows of unknown number: their extrema, their size, and a sample that merges."""

from dataclasses import dataclass

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.backends.cpu.tiles import float_for
from gpuscale.backends.sparse.block import SparseBlock
from gpuscale.sources.base import Part, affordable_rows, extrema_of
from gpuscale.summaries import Extrema
from gpuscale.typing import Counts, Floats

SELECTION_ROWS, SELECTION_VALUES = 1 << 14, 1 << 20
"""The largest sample for selection, where it only says roughly where the quantiles lie."""
SELECTION_THINNING = 16
"""A part offers that sample one row in so many, since nearly all offers lose to later ones."""


@dataclass(frozen=True)
class Reservoir:
    """Every row draws a random ticket; the sample is the rows with the lowest, in that order."""

    extrema: Extrema
    stored: Counts
    """How many values each column stores: fewer than its rows in sparse data."""
    capacity: int
    tickets: Floats
    sample: np.ndarray
    """(rows, features), float32 if that holds every part's dtype and float64 otherwise."""

    @property
    def is_whole(self) -> bool:
        return len(self.sample) == self.extrema.rows

    def merge(self, other: "Reservoir") -> "Reservoir":
        tickets = np.concatenate([self.tickets, other.tickets])
        lowest = np.argsort(tickets, kind="stable")[: self.capacity]
        sample = np.concatenate([self.sample, other.sample]).take(lowest, axis=0)
        extrema, stored = self.extrema.merge(other.extrema), self.stored + other.stored
        return Reservoir(extrema, stored, self.capacity, tickets[lowest], sample)


def reservoir_of(rows: int | None, part: Part) -> Reservoir:
    """`rows` is the size of the sample, or None for the size that selection wants."""
    extrema, block = extrema_of(part), part.block
    features = block.shape[1]
    if rows:
        capacity, offered = affordable_rows(rows, features), extrema.rows
    else:
        capacity = min(SELECTION_ROWS, max(SELECTION_VALUES // features, 1))
        offered = -(-extrema.rows // SELECTION_THINNING)
    drawn = min(capacity, offered)
    random = np.random.default_rng(part.position)
    # The lowest of n exponential tickets have exponential gaps, so the rest need not be drawn.
    tickets = np.cumsum(random.exponential(size=drawn) / (extrema.rows - np.arange(drawn)))
    chosen = random.choice(extrema.rows, drawn, replace=False)
    sample = move(part.backend.take_rows(block, chosen), None).reshape(drawn, features)
    is_sparse = isinstance(block, SparseBlock)
    stored = block.column_lengths() if is_sparse else np.full(features, extrema.rows)
    sample = sample.astype(float_for(sample.dtype), copy=False)
    return Reservoir(extrema, stored, capacity, tickets, sample)
