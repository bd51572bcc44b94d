"""A first look at rows of unknown number: how many they are, and a sample that merges."""

from dataclasses import dataclass, replace

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.backends.sparse.block import SparseBlock
from gpuscale.floats import float_for
from gpuscale.sources.base import Part, affordable_rows, extrema_of
from gpuscale.sources.pieces import row_count
from gpuscale.summaries import Extrema
from gpuscale.typing import Counts, Floats

SELECTION_ROWS, SELECTION_VALUES = 1 << 14, 1 << 20
"""The largest sample for selection, where it only says roughly where the quantiles lie."""
SELECTION_THINNING = 16
"""A part offers that sample one row in so many, since nearly all offers lose to later ones."""


@dataclass(frozen=True)
class Reservoir:
    """Every row draws a random ticket; the sample is the rows with the lowest, in that order."""

    rows: int
    stored: Counts
    """How many values each column stores: fewer than its rows in sparse data."""
    extrema: Extrema | None
    capacity: int
    tickets: Floats
    pieces: tuple[np.ndarray, ...]
    """(rows, features) for the tickets, as float32 if that holds their dtype and else float64."""

    @property
    def sample(self) -> np.ndarray:
        """The one piece of a reservoir that is `trimmed`."""
        (sample,) = self.pieces
        return sample

    def trimmed(self) -> "Reservoir":
        lowest = np.argsort(self.tickets, kind="stable")[: self.capacity]
        sample = np.concatenate(self.pieces).take(lowest, axis=0)
        return replace(self, tickets=self.tickets[lowest], pieces=(sample,))

    def merge(self, other: "Reservoir") -> "Reservoir":
        both = Reservoir(
            self.rows + other.rows,
            self.stored + other.stored,
            self.extrema and other.extrema and self.extrema.merge(other.extrema),
            self.capacity,
            np.concatenate([self.tickets, other.tickets]),
            self.pieces + other.pieces,
        )
        # Trimming copies the whole sample, so it waits until there is much to drop.
        return both.trimmed() if len(both.tickets) > 1.5 * self.capacity else both


def reservoir_of(size: int | None, part: Part) -> Reservoir:
    """A sample of `size` rows with the extrema, or for None only selection's sample."""
    block = part.unweighted_block()
    rows, features = row_count(block), block.shape[1]
    if size:
        extrema, capacity, offered = extrema_of(part), affordable_rows(size, features), rows
    else:
        extrema, capacity = None, min(SELECTION_ROWS, max(SELECTION_VALUES // features, 1))
        offered = -(-rows // SELECTION_THINNING)
    drawn = min(capacity, offered)
    random = np.random.default_rng(part.position)
    # The lowest of n exponential tickets have exponential gaps, so the rest need not be drawn.
    tickets = np.cumsum(random.exponential(size=drawn) / (rows - np.arange(drawn)))
    chosen = random.choice(rows, drawn, replace=False)
    sample = move(part.backend.take_rows(block, chosen), None).reshape(drawn, features)
    stored = block.column_lengths() if isinstance(block, SparseBlock) else np.full(features, rows)
    sample = sample.astype(float_for(sample.dtype), copy=False)
    return Reservoir(rows, stored, extrema, capacity, tickets, (sample,))
