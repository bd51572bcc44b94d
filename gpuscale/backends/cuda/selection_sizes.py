"""How many bins and how much work space the kernels in kernels/select/ get."""

from typing import Any, NamedTuple

import numpy as np

from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.kernels import card
from gpuscale.backends.cuda.layout import Geometry, even_share, power_of_two, widest_tile
from gpuscale.typing import Array

TARGET_WORDS = 4
"""The 32-bit words of a `Target` in kernels/select/keys.cuh."""
_BIN_BYTES = 12
"""A bin's total and its cursor."""
_LARGEST_CAPACITY = 1 << 30
"""A cursor has 31 bits for a place among a column's gathered keys."""


class Binning(NamedTuple):
    intervals: int
    parts: int
    keyed: bool = False
    """Whether an interval's parts are evenly spaced by key, and not by value."""

    @property
    def bins(self) -> int:
        return self.intervals * self.parts

    def shared_bytes(self, key: np.dtype[Any]) -> int:
        """What one column takes; see `Bins` in kernels/select/bins.cuh."""
        return self.intervals * (self.parts + 3) * key.itemsize


class SelectionSizes:
    """For a number of quantile levels of a block, ranked as keys of the given dtype."""

    def __init__(self, block: Array, levels: int, key: np.dtype[Any]) -> None:
        geometry, few = Geometry.of_block(block), levels <= tuning.FEW_LEVELS
        self.rows = rows = geometry.rows
        self.targets = 2 * levels
        self.sorted_whole = rows <= min(
            max(tuning.SORTED_ROWS, self.targets), tuning.LARGEST_SAMPLE
        )
        self.first = _first_binning(geometry, levels, key, card(block.device.id).shared_bytes)
        self.later = Binning(*(tuning.LATER_FEW if few else tuning.LATER_MANY), keyed=True)
        sample = max(tuning.SMALLEST_SAMPLE, tuning.SAMPLE_PER_INTERVAL * self.first.intervals)
        self.sample = power_of_two(rows if self.sorted_whole else min(sample, rows // 2))

        # A share of X for work space; few levels need far less than they may have.
        budget = tuning.WORK_BYTES + int((0.2 if few else 0.4) * block.nbytes)
        expected = rows * self.targets // self.first.bins
        # Small data gets room for every row, since there a further round costs more than it saves.
        spare = tuning.WORK_BYTES // 4 // (geometry.features * key.itemsize)
        wanted = min(max(min(expected, rows // 3), rows // 16, 64, spare), rows)
        self.capacity = min(wanted, budget * 3 // 4 // key.itemsize, _LARGEST_CAPACITY)
        """The keys that a column may gather in a round."""
        bins = max(self.first.bins, self.later.bins)
        self.room = self.capacity + 2 * min(self.targets, bins)
        """Those, and the extremes of its watched bins."""
        intervals = max(self.first.intervals, self.later.intervals)
        self.splitters = 0 if self.sorted_whole else intervals + 1

        column_bytes = (self.targets + self.splitters) * key.itemsize + 8
        if not self.sorted_whole:
            column_bytes += self.room * key.itemsize + bins * _BIN_BYTES
            column_bytes += self.targets * 4 * (TARGET_WORDS + 1)
        self.columns = even_share(geometry.features, max(budget // column_bytes, 1))
        """How many columns the work space takes at once: all of them, unless rows are few."""


def _first_binning(geometry: Geometry, levels: int, key: np.dtype[Any], limit: int) -> Binning:
    """Enough bins that the wanted ones hold a small share of the rows, in `limit` shared bytes."""
    intervals = tuning.FEW_INTERVALS if levels <= tuning.FEW_LEVELS else tuning.MANY_INTERVALS
    needed = min(tuning.BINS_PER_LEVEL * levels, geometry.rows // 2, tuning.MOST_BINS)
    binning = Binning(intervals, power_of_two(max(needed, tuning.FEWEST_BINS) / intervals))
    while binning.shared_bytes(key) > limit:
        binning = Binning(intervals, binning.parts // 2)
    tile = widest_tile(geometry, binning.shared_bytes(key), limit)
    while binning.bins < min(geometry.rows // tuning.ROWS_PER_BIN, tuning.MOST_BINS):
        finer = Binning(intervals, 2 * binning.parts)
        if tile * finer.shared_bytes(key) > limit // 3:
            break
        binning = finer
    return binning
