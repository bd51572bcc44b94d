"""Pointwise maps: the quick form on every value, and the careful formula on those it doubts."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuscale.backends.base import Flags
from gpuscale.backends.cpu.mapping import TiledMapper, TileMap, extremes
from gpuscale.backends.cpu.ops import NumpyOps, SweepOps
from gpuscale.backends.cpu.tiles import HUGE_TILE, LANES, LARGE_TILE, Cut, Strip, spans
from gpuscale.floats import FLOAT64
from gpuscale.maps import Pointwise
from gpuscale.maps.quick import Sweeps

DIRECT_VALUES = 1 << 17
DIRECT_RUN = 32
"""A block of up to so many values, in runs of at least this length, needs no tiles."""
CAREFUL_VALUES = 1 << 13
"""The careful formula has many temporaries. At this size the allocator reuses them."""


class PointwiseMapper(TiledMapper):
    map: Pointwise

    def __init__(self, map: Pointwise, source: np.dtype, result: np.dtype, device: None) -> None:
        super().__init__(map, source, result, device)
        with np.errstate(all="ignore"):
            self.precision = map.precision(source, result)
            self._sweeps = Sweeps(
                map.quick_form(self.precision, source.name), self.precision, SweepOps()
            )
        sweeps = self._sweeps
        self._trusted_everywhere = float(sweeps.lowest.max()), float(sweeps.highest.min())
        self._untiled = [each[:, None] if each.ndim else each for each in sweeps.operands]

    @cached_property
    def _table(self) -> dict[str, np.ndarray]:
        return self.map.table()

    def __call__(
        self,
        block: np.ndarray,
        out: np.ndarray | None,
        check: bool = True,
        groups: np.ndarray | None = None,
    ) -> Flags:
        size, features = block.size, block.shape[1]
        is_one_tile = size <= LANES or (
            size <= DIRECT_VALUES and not 1 < features < DIRECT_RUN and block.flags.c_contiguous
        )
        if not is_one_tile:
            return super().__call__(block, out, check, groups)
        if groups is None:
            tile_map = partial(self._map_values, _columns_of(0, features), self._untiled, check)
        else:
            tile_map = partial(self._map_grouped, _columns_of(0, features), features, check)
        with np.errstate(all="ignore"):
            flags = self._map_tile(tile_map, block.astype(self.precision, copy=False), out, groups)
        return flags if check else Flags.NONE

    def _cut(self, block: np.ndarray) -> Cut:
        # Many sweeps want a tile that stays in cache, and few want the fewest calls around them.
        is_brief = self._sweeps.is_total and self.result == self.precision
        return Cut(HUGE_TILE if is_brief else LARGE_TILE * 2 // self.precision.itemsize)

    def _tile_map(self, block: np.ndarray, strip: Strip, check: bool, grouped: bool) -> TileMap:
        columns = _columns_of(strip.features.start, strip.features.stop)
        if grouped:
            return partial(self._map_grouped, columns, block.shape[1], check)
        operands = [strip.spread(each) if each.ndim else each for each in self._sweeps.operands]
        return partial(self._map_values, columns, operands, check)

    def _map_grouped(
        self,
        features: Callable[[], np.ndarray],
        width: int,
        check: bool,
        x: np.ndarray,
        z: np.ndarray | None,
        groups: Any,
    ) -> Flags:
        columns = groups if width == 1 else groups * np.intp(width) + features()
        operands = [each.take(columns) if each.ndim else each for each in self._sweeps.operands]
        return self._map_values(lambda: columns, operands, check, x, z, None)

    def _map_values(
        self,
        columns: Callable[[], np.ndarray],
        operands: list[np.ndarray],
        check: bool,
        x: np.ndarray,
        z: np.ndarray | None,
        groups: None,
    ) -> Flags:
        """`columns` gives the table's column for each value, to broadcast against x."""
        sweeps, doubted = self._sweeps, None
        if check or not sweeps.is_total:
            least, most = extremes(x)
            if not self._trusted_everywhere[0] <= least <= most <= self._trusted_everywhere[1]:
                doubted = self._doubted(x, columns())
        if z is not None:
            sweeps.run(operands, x, z)
        return Flags.NONE if doubted is None else self._redo(*doubted, z)

    def _doubted(self, x: np.ndarray, columns: np.ndarray) -> tuple[Any, ...] | None:
        """Where x is outside its column's interval, those values, and their columns."""
        lowest, highest = (
            end.take(columns) if end.ndim else end
            for end in (self._sweeps.lowest, self._sweeps.highest)
        )
        outside = x < lowest
        outside |= x > highest
        found = np.flatnonzero(outside)
        if not len(found):
            return None
        where = np.unravel_index(found, x.shape)
        return where, x[where].astype(FLOAT64), np.broadcast_to(columns, x.shape)[where]

    def _redo(self, where: Any, x: np.ndarray, columns: np.ndarray, z: np.ndarray | None) -> Flags:
        ops, exact = NumpyOps(), np.empty_like(x)
        for some in spans(len(x), CAREFUL_VALUES):
            table = {
                name: row.take(columns[some], axis=-1) if row.ndim else row
                for name, row in self._table.items()
            }
            exact[some] = self.map.evaluate(ops, x[some], table, self.source.name)
        if z is not None:
            z[where] = exact
        flags, finite = Flags.NONE, np.isfinite(x)
        if ops.refused:
            flags = Flags.NO_PREIMAGE if self.map.inverse else Flags.BAD_INPUT
        if np.isinf(exact.astype(self.result)[finite]).any():
            flags |= Flags.OVERFLOW
        return flags if finite.all() else Flags.BAD_INPUT


def _columns_of(start: int, stop: int) -> Callable[[], np.ndarray]:
    return lambda: np.arange(start, stop)[:, None]
