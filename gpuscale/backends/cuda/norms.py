"""Chooses how kernels/unit_norm.cu takes a block's rows."""

from typing import Any, NamedTuple

import numpy as np

from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.layout import Triple, ceil_div, power_of_two


class RowPlan(NamedTuple):
    rows: int
    """Rows that a thread holds."""
    items: int
    width: int
    tall: bool
    threads: int
    team: int
    spacing: int

    def blocks(self, rows: int) -> int:
        return ceil_div(rows, self.threads // self.team * self.rows)


def plan_rows(shape: Triple, strides: Triple, real: np.dtype[Any], pack: int) -> RowPlan:
    """`pack` is how many values fit one access, or 1 unless both arrays are contiguous."""
    outer, features, inner = shape
    values = tuning.ROW_VALUES * 4 // real.itemsize
    row_stride = strides[2] if inner > 1 else strides[0]
    if features > 1 and outer * inner > 1 and abs(row_stride) < abs(strides[1]):
        return _plan_across(features, values, pack if inner % pack == 0 else 1, real.itemsize)
    return _plan_along(features, values, pack if inner == 1 and features % pack == 0 else 1)


def _plan_along(features: int, values: int, width: int) -> RowPlan:
    """A row is contiguous, so a team's members are neighbours."""
    packs, most = ceil_div(features, width), max(values // width, 1)
    # Short rows get few threads, several rows each: that spares shuffles.
    items = 1 if packs <= 8 else min(most, 4) if packs <= 32 * 4 else most
    if packs > 1024 * items:
        items *= 2
    team = min(power_of_two(packs / items), 1024)
    rows = min(max(most // items, 1), 4)
    return RowPlan(rows, items, width, False, 256 if team <= 256 else 1024, team, 1)


def _plan_across(features: int, values: int, pack: int, itemsize: int) -> RowPlan:
    """Rows are neighbours in memory, so neighbouring threads take different ones."""
    items = min(max(values // pack, 1), max(power_of_two(features), 4))
    rows = pack if pack > 1 else min(values // items, 4)
    wide = max(tuning.TALL_BYTES // (pack * itemsize), 1)
    threads, team = 256, power_of_two(features / items)
    if team > threads // wide:
        threads, items = 1024, 2 * items
        team = power_of_two(features / items)
        if team > threads * pack * itemsize // tuning.NARROWEST_TALL_BYTES:
            team = threads // wide
    return RowPlan(rows, items, 1, pack > 1, threads, team, threads // team)
