"""A named set of cases, with the figures to make of them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from bench.cases import Case, Contest
from bench.figures import Figures

FIRST, USUAL, LAST = range(3)


class Suite(NamedTuple):
    name: str
    device: str
    cases: Callable[[float, bool], Iterable[Case | Contest]]
    """Takes the size of a large input in bytes, and whether `--full` was given."""
    figures: Figures
    turn: int = USUAL
    """When it runs. A time budget cuts the last suites first."""
