"""What the CPU's mappers share: the walk over tiles, and noticing a result that overflows."""

from abc import ABC, abstractmethod
from functools import partial, reduce
from operator import or_

import numpy as np
from ml_dtypes import finfo

from gpuscale.backends.base import Flags, Mapper
from gpuscale.backends.cpu.scratch import scratch
from gpuscale.backends.cpu.tiles import LARGE_TILE, Cut, Strip, arrange, packed, run_strips


class StripMap(ABC):
    """Maps the tiles of one strip."""

    @abstractmethod
    def __call__(self, x: np.ndarray, z: np.ndarray | None, groups: np.ndarray | None) -> None:
        """From x into z, which may be x, both in the working precision. None only checks x."""

    @abstractmethod
    def finish(self) -> Flags:
        """Completes the tiles since the last call, and says what they held."""


class TiledMapper(Mapper):
    precision: np.dtype

    @abstractmethod
    def _cut(self, block: np.ndarray) -> Cut: ...

    @abstractmethod
    def _strip_map(self, block: np.ndarray, strip: Strip, check: bool) -> StripMap: ...

    def __call__(
        self,
        block: np.ndarray,
        out: np.ndarray | None,
        check: bool = True,
        groups: np.ndarray | None = None,
    ) -> Flags:
        """Without `out`, nothing is written."""
        blocks = [block, block if out is None else out]
        if groups is not None:
            blocks.append(np.broadcast_to(groups, block.shape))
        blocks = arrange(*blocks)
        work = partial(self._map_strip, blocks, out is not None, check)
        cut = self._cut(blocks[0])
        if groups is not None:  # Each parameter is then gathered into an array of a tile's size.
            cut = Cut(min(cut.values, LARGE_TILE // 2))
        flags = reduce(or_, set[Flags]().union(*run_strips(work, blocks[0], cut)))
        return flags if check else Flags.NONE

    def screen(self, block: np.ndarray) -> Flags:
        return self(block, None) & ~Flags.NO_PREIMAGE

    def _map_strip(
        self, blocks: list[np.ndarray], writes: bool, check: bool, strip: Strip
    ) -> set[Flags]:
        strip_map, found = self._strip_map(blocks[0], strip, check), set()
        for tile, place, *spread in zip(*map(strip.tiles, blocks), strict=True):
            x, groups = packed(tile, self.precision), [each[..., :1, :] for each in spread]
            found.add(self._map_tile(strip_map, x, place if writes else None, *groups))
        return {*found, strip_map.finish()}

    def _map_tile(
        self,
        strip_map: StripMap,
        x: np.ndarray,
        place: np.ndarray | None,
        groups: np.ndarray | None = None,
    ) -> Flags:
        if self.result == self.precision:
            strip_map(x, place, groups)
            return Flags.NONE
        z = scratch("wide result", x.shape, self.precision)
        strip_map(x, z, groups)
        flags = strip_map.finish()
        if place is not None:
            place[...] = z
        fits = flags is Flags.BAD_INPUT or not overflows(z, self.result)
        return flags if fits else flags | Flags.OVERFLOW


def extremes(x: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, NaN aside."""
    return float(np.fmin.reduce(x, None)), float(np.fmax.reduce(x, None))


def overflows(z: np.ndarray, dtype: np.dtype) -> bool:
    """Whether some value is infinite once rounded to the dtype."""
    least, most = extremes(z)
    size = max(-least, most)
    return size > float(finfo(dtype).max) and bool(np.isinf(np.array(size).astype(dtype)))
