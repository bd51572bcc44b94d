"""What every backend does to one block.

A block is a non-empty array of the backend's own kind with shape (outer, features, inner) and
any strides: row-major data is (rows, features, 1), column-major data is (1, features, rows) and
NCHW images are (N, C, H * W). Its dtype is a native-order bool, integer, float16, bfloat16,
float32 or float64.
"""

from abc import ABC, abstractmethod
from enum import IntFlag
from typing import Literal

from gpuscale.maps import Map
from gpuscale.selection.tally import Query, Tally
from gpuscale.summaries import Extrema, Levels, Moments, PowerProbe, PowerSums
from gpuscale.typing import Array, Counts, Floats


class Flags(IntFlag):
    """What a map met on its way."""

    NONE = 0
    BAD_INPUT = 1
    """Infinity, or a value that `Map.check` refuses. `Backend.check` names it."""
    NO_PREIMAGE = 2
    """An inverse gave NaN for a value that the forward map never produces."""
    OVERFLOW = 4
    """A finite value gave a result beyond the range of the output's dtype."""


class Backend(ABC):
    """`extrema`, `moments` and `quantiles` raise `BadColumnError` on infinity."""

    name: Literal["cpu", "cuda"]

    @abstractmethod
    def extrema(self, block: Array) -> Extrema: ...

    @abstractmethod
    def moments(self, block: Array, weights: Array | None = None) -> Moments:
        """`weights` are non-negative float64 of shape (outer, 1, inner), where the block is."""

    @abstractmethod
    def power_sums(self, block: Array, probe: PowerProbe) -> PowerSums:
        """The block's values must be finite and inside the domain."""

    @abstractmethod
    def quantiles(self, block: Array, levels: Levels, center: Floats | None = None) -> Floats:
        """Exact (levels, features) quantiles of x, or of float64 |x - center|."""

    @abstractmethod
    def tally(self, block: Array, query: Query) -> Tally:
        """One pass of exact selection, for rows that come in several blocks."""

    @abstractmethod
    def take_rows(self, block: Array, rows: Counts) -> Array:
        """A new block of the given rows, numbered as outer * inner_size + inner."""

    @abstractmethod
    def apply(self, map: Map, block: Array, out: Array, check: bool = True) -> Flags:
        """Write the mapped block to `out`, a float array of its shape or the block itself.

        Without `check` the flags are not read, so nothing waits for the work to finish.
        """

    def screen(self, map: Map, block: Array) -> Flags:
        """What stands against mapping the block in place: BAD_INPUT or OVERFLOW. Writes nothing."""
        return self.apply(map, block, block.copy()) & ~Flags.NO_PREIMAGE

    def check(self, map: Map, block: Array) -> None:
        """Raise for the first column that the map does not take."""
        map.check(self.extrema(block))
