"""A map with parameters for each group of rows, together with the rows' groups."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpuscale.maps.base import Map
from gpuscale.typing import Array


@dataclass(frozen=True, eq=False)
class ByGroup(Map):
    """Lasts for one call. Backends never see it: they are given `map` and `groups` apart."""

    map: Map
    """Its column `group * features + feature` holds the parameters, unless it is ragged."""
    features: int
    groups: Array
    """Each row's group, as (outer, 1, inner) of the block."""

    @property
    def cost(self) -> Any:  # type: ignore[override]
        return self.map.cost

    def apart(self) -> tuple[Map, Array]:
        return self.map, self.groups

    def _starts(self) -> np.ndarray:
        """Where each group's columns begin. A ragged map's groups all share the same."""
        return np.arange(0, getattr(self.map, self.map.per_feature[0]).shape[-1], self.features)

    def take(self, features: Any) -> Self:
        chosen = np.arange(self.features)[features]
        columns = np.add.outer(self._starts(), chosen).ravel()
        return replace(self, map=self.map.take(columns), features=len(chosen))
