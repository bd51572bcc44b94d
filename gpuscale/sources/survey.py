"""A first look at rows of unknown number: their extrema, and a sample that merges."""

from dataclasses import dataclass

import numpy as np

from gpuscale.backends.arrays import move
from gpuscale.backends.cpu.tiles import float_for
from gpuscale.sources.base import Part, affordable_rows, extrema_of
from gpuscale.summaries import Extrema
from gpuscale.typing import Floats


@dataclass(frozen=True)
class Survey:
    """Every row draws a random ticket; the sample is the rows with the lowest, in that order."""

    extrema: Extrema
    capacity: int
    tickets: Floats
    sample: np.ndarray
    """(rows, features), float32 if that holds every part's dtype and float64 otherwise."""

    @property
    def is_whole(self) -> bool:
        return len(self.sample) == self.extrema.rows

    def merge(self, other: "Survey") -> "Survey":
        tickets = np.concatenate([self.tickets, other.tickets])
        lowest = np.argsort(tickets, kind="stable")[: self.capacity]
        sample = np.concatenate([self.sample, other.sample])[lowest]
        return Survey(self.extrema.merge(other.extrema), self.capacity, tickets[lowest], sample)


def survey_of(rows: int | None, part: Part) -> Survey:
    """`rows` is the size of the sample, or None for the size that selection wants."""
    extrema = extrema_of(part)
    features = part.block.shape[1]
    for_selection = int(np.clip((1 << 19) // features, 1 << 10, 1 << 14))
    capacity = affordable_rows(rows, features) if rows else for_selection
    drawn = min(capacity, extrema.rows)
    random = np.random.default_rng(part.position)
    # The lowest of n exponential tickets have exponential gaps, so the rest need not be drawn.
    tickets = np.cumsum(random.exponential(size=drawn) / (extrema.rows - np.arange(drawn)))
    chosen = random.choice(extrema.rows, drawn, replace=False)
    block = move(part.backend.take_rows(part.block, chosen), None)
    sample = block.transpose(0, 2, 1).reshape(drawn, features)
    return Survey(extrema, capacity, tickets, sample.astype(float_for(sample.dtype), copy=False))
