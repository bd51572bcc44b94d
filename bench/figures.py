"""The figures that rows give, each beside its target where it has one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from bench.data import Input
from bench.results import Row


class Table(NamedTuple):
    title: str
    unit: str = ""
    """Empty for a speedup, which is the other contender's time over gpuscale's."""

    @property
    def is_speedup(self) -> bool:
        return not self.unit


FIT = Table("fit", "reads of X")
TRANSFORM = Table("transform", "copies of X")
MILLISECONDS = Table("Time", "ms")
PEERS = Table("The headline input, against every peer")


@dataclass(frozen=True)
class Figure:
    table: Table
    line: str
    scaler: str
    operation: str
    value: float
    target: float | None = None
    peer: str | None = None
    is_extrapolated: bool = False
    is_headline: bool = False

    @property
    def gap(self) -> float:
        """How many times worse than the target; above 1 is a miss."""
        if self.target is None:
            return 0
        return self.target / self.value if self.table.is_speedup else self.value / self.target


class Measurement:
    """A row of gpuscale's, beside the other rows for the same suite, input and scaler."""

    def __init__(self, row: Row, beside: list[Row], vectors: str | None) -> None:
        self.row, self.beside, self.vectors = row, beside, vectors
        self.source = Input(**row["input"] | {"shape": tuple(row["input"]["shape"])})
        self.scaler, self.operation, self.seconds = row["scaler"], row["operation"], row["seconds"]
        self.rivals = self.others(self.operation)

    def others(self, operation: str) -> dict[str, Row]:
        """The rows of one operation, but for this one, by contender."""
        rows = (row for row in self.beside if row["operation"] == operation and row is not self.row)
        return {row["contender"]: row for row in rows}

    @property
    def floor(self) -> Any:
        """The seconds that a copy would take to move as many bytes."""
        return self.row["copy_seconds"] * self.row["bytes_moved"] / (2 * self.source.nbytes)

    def figure(
        self, table: Table, line: str, value: float, target: float | None = None, **more: Any
    ) -> Figure:
        line = f"{line}, {self.vectors}" if self.vectors else line
        return Figure(table, line, self.scaler, self.operation, value, target, **more)

    def speedup(self, table: Table, peer: str, target: float | None, **more: Any) -> Figure:
        row, line = self.rivals[peer], f"{self.source} {self.operation}, {peer}"
        more |= {"peer": peer, "is_extrapolated": "measured_shape" in row}
        return self.figure(table, line, row["seconds"] / self.seconds, target, **more)


Figures = Callable[[Measurement], Iterator[Figure]]


def speedups(
    title: str, target: Callable[[Measurement, str], float | None] = lambda *_: None
) -> Figures:
    """The usual figures of a suite: one for each peer, with the least speedup that will do."""

    def figures(ours: Measurement) -> Iterator[Figure]:
        return (ours.speedup(Table(title), peer, target(ours, peer)) for peer in ours.rivals)

    return figures


def misses(figures: list[Figure]) -> list[Figure]:
    """The missed targets, worst first."""
    return sorted((figure for figure in figures if figure.gap > 1), key=lambda f: -f.gap)
