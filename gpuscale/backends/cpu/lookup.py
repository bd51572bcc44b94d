"""Lookup maps: each strip searches the quantiles of its own features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtr

from gpuscale.backends.base import Flags
from gpuscale.backends.cpu import ranking
from gpuscale.backends.cpu.mapping import StripMap, TiledMapper
from gpuscale.backends.cpu.ops import NumpyOps
from gpuscale.backends.cpu.tiles import Cut, Strip
from gpuscale.floats import FLOAT64
from gpuscale.maps import NORMAL_LIMIT, Quantile
from gpuscale.maps.quantile import knots_of
from gpuscale.maps.ragged import GroupKnots

TILE_BYTES = 5 << 17
"""A search takes some thirty calls, and threads would queue for the GIL on smaller tiles."""
RANKER_FEATURES = 128
"""Features that one strip searches, at 1,000 quantiles each: their tables stay in cache."""


class LookupMapper(TiledMapper):
    map: Quantile

    def __init__(self, map: Quantile, source: np.dtype, result: np.dtype, device: None) -> None:
        super().__init__(map, source, result, device)
        self.precision = FLOAT64 if map.inverse else map.precision(source, result)
        self.rankers: dict[tuple[int, int], ranking.Ranker] = {}
        self._quantiles = np.ascontiguousarray(map.quantiles) if map.inverse else map.quantiles
        self._width = max(1, RANKER_FEATURES * 1000 // max(len(map.quantiles), 1000))

    def _cut(self, block: np.ndarray) -> Cut:
        if self.map.inverse:
            return Cut(TILE_BYTES // self.precision.itemsize)
        # A guide makes each feature's tables about four times the size.
        features = max(1, self._width // (4 if ranking.guide_pays(block) else 1))
        return Cut(TILE_BYTES // self.precision.itemsize, features)

    def _strip_map(self, block: np.ndarray, strip: Strip, check: bool) -> StripMap:
        return _LookupStrip(self, block, strip, check)

    def look_up_for(self, block: np.ndarray, strip: Strip) -> Callable[..., object]:
        """What maps the strip's tiles, from x into z."""
        if self.map.inverse:
            return partial(ranking.values_at, self._quantiles, strip, self.map.normal, self._limit)
        return partial(self._ranker(block, strip).score, strip, ranking.guide_pays(block))

    @cached_property
    def _limit(self) -> float:
        """The normal score of a column's maximum, as the input was rounded."""
        return float(NumpyOps().rounded(np.array(NORMAL_LIMIT), self.source.name))

    @cached_property
    def _ragged_table(self) -> dict[str, np.ndarray]:
        knots = self._quantiles
        if not self.map.inverse:
            knots = knots_of(NumpyOps(), knots, self.source.name, self.precision)
        return self.map.table() | {"quantiles": np.ascontiguousarray(knots)}

    def look_up_in_groups(
        self, strip: Strip, x: np.ndarray, z: np.ndarray, groups: np.ndarray
    ) -> None:
        table, normal = self._ragged_table, self.map.normal
        features = np.arange(strip.features.start, strip.features.stop)[:, None]
        knots = GroupKnots(NumpyOps(), table, groups, features)
        if not self.map.inverse:
            most = int(table["levels"][groups].max())
            ranking.score_of(*knots.rank(x, most, normal), normal, z)
        else:
            z[...] = knots.value_at(
                np.where(abs(x) >= self._limit, x > 0, ndtr(x)) if normal else x.clip(0, 1)
            )

    def _ranker(self, block: np.ndarray, strip: Strip) -> ranking.Ranker:
        features = strip.features
        ranker = self.rankers.get((features.start, features.stop))
        if ranker is None:
            quantiles = self._quantiles[:, features]
            knots = knots_of(NumpyOps(), quantiles, self.source.name, self.precision)
            ranker = ranking.Ranker(knots, self.map.normal)
            # Large tables are kept only for calls with so few rows that building them is the work.
            if block.shape[1] <= self._width or 4 * block.size < self._quantiles.size:
                self.rankers[features.start, features.stop] = ranker
        return ranker


@dataclass
class _LookupStrip(StripMap):
    mapper: LookupMapper
    block: np.ndarray
    strip: Strip
    check: bool
    saw_infinity: bool = False
    look_up: Callable[..., object] | None = None

    def __call__(self, x: np.ndarray, z: np.ndarray | None, groups: np.ndarray | None) -> None:
        self.saw_infinity |= self.check and bool(np.count_nonzero(np.isinf(x)))
        if z is not None and groups is not None:
            self.mapper.look_up_in_groups(self.strip, x, z, groups)
        elif z is not None:
            self.look_up = self.look_up or self.mapper.look_up_for(self.block, self.strip)
            self.look_up(x, z)

    def finish(self) -> Flags:
        return Flags.BAD_INPUT if self.saw_infinity else Flags.NONE
