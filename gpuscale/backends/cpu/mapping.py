"""What the CPU's mappers share: the walk over tiles, and noticing a result that overflows."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import TypeAlias

import numpy as np
from ml_dtypes import finfo

from gpuscale.backends.base import Flags, Mapper
from gpuscale.backends.cpu.scratch import scratch
from gpuscale.backends.cpu.tiles import Cut, Strip, arrange, packed, run_strips

TileMap: TypeAlias = Callable[[np.ndarray, np.ndarray | None, np.ndarray | None], Flags]
"""Maps a tile, in the working precision, into its second argument, which may be the tile itself.
None there asks only for the flags. The third argument is each row's group, if there are groups."""


class TiledMapper(Mapper):
    precision: np.dtype

    @abstractmethod
    def _cut(self, block: np.ndarray) -> Cut: ...

    @abstractmethod
    def _tile_map(self, block: np.ndarray, strip: Strip, check: bool, grouped: bool) -> TileMap: ...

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
        flags = reduce(or_, set(run_strips(work, blocks[0], self._cut(blocks[0]))))
        return flags if check else Flags.NONE

    def screen(self, block: np.ndarray) -> Flags:
        return self(block, None) & ~Flags.NO_PREIMAGE

    def _map_strip(
        self, blocks: list[np.ndarray], writes: bool, check: bool, strip: Strip
    ) -> Flags:
        tile_map = self._tile_map(blocks[0], strip, check, len(blocks) > 2)
        found = {
            self._map_tile(tile_map, packed(tile, self.precision), place if writes else None, *rest)
            for tile, place, *rest in zip(*map(strip.tiles, blocks), strict=True)
        }
        return reduce(or_, found)

    def _map_tile(
        self,
        tile_map: TileMap,
        x: np.ndarray,
        place: np.ndarray | None,
        groups: np.ndarray | None = None,
    ) -> Flags:
        if self.result == self.precision:
            return tile_map(x, place, groups)
        z = scratch("wide result", x.shape, self.precision)
        flags = tile_map(x, z, groups)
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
