"""Chooses how the unit-norm kernels take a block's rows."""

from typing import Any, NamedTuple

import numpy as np

from gpuscale.backends.cuda import tuning
from gpuscale.backends.cuda.kernels import Launch, kernel, struct
from gpuscale.backends.cuda.layout import Triple, ceil_div, power_of_two
from gpuscale.maps import UnitNorm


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


def norm_launch(
    map: UnitNorm,
    shape: Triple,
    strides: Triple,
    out_strides: Triple,
    source: np.dtype[Any],
    result: np.dtype[Any],
    device: int,
    pack: int,
) -> Launch:
    """`pack` is how many values fit one access, or 1 unless both arrays are contiguous."""
    real, (outer, features, inner) = map.precision(source, result), shape
    types, pack = (
        (source, result, real, map.norm.upper()),
        min(pack, tuning.PACK_BYTES // real.itemsize),
    )
    if inner == 1 and features % pack and features <= tuning.SHORT_ROW:
        rows, threads = max(tuning.ROW_VALUES // features, 1), tuning.SHORT_ROW_THREADS
        short = kernel(
            device, "unit_norm_short.cu", "unit_short_rows", *types, features, rows, pack, threads
        )
        return Launch(short, ceil_div(outer, rows * threads), threads, (outer * features,))

    plan = plan_rows(shape, strides, real, pack)
    if inner == 1:  # one segment, with the rows along the outer axis
        outer, inner, strides, out_strides = 1, outer, strides[::-1], out_strides[::-1]
    blocks = plan.blocks(inner)
    layout = struct(inner, features, blocks, *strides, *out_strides, plan.team, plan.spacing)
    unit_rows = kernel(device, "unit_norm.cu", "unit_rows", *types, *plan[:5])
    return Launch(unit_rows, outer * blocks, plan.threads, (layout,))


def plan_rows(shape: Triple, strides: Triple, real: np.dtype[Any], pack: int) -> RowPlan:
    outer, features, inner = shape
    values = tuning.ROW_VALUES * 4 // real.itemsize
    row_stride = strides[2] if inner > 1 else strides[0]
    if features > 1 and outer * inner > 1 and abs(row_stride) < abs(strides[1]):
        pack = pack if inner % pack == 0 else 1
        return _plan_across(outer * inner, features, values, pack, real.itemsize)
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


def _plan_across(length: int, features: int, values: int, pack: int, itemsize: int) -> RowPlan:
    """Rows are neighbours in memory, so neighbouring threads take different ones."""

    def largest_team(threads: int, contiguous_bytes: int) -> int:
        return max(threads * pack * itemsize // contiguous_bytes, 1)

    items = min(max(values // pack, 1), max(power_of_two(features), 4))
    rows = pack if pack > 1 else min(values // items, 4)
    threads, team = 256, power_of_two(features / items)
    if team > largest_team(threads, tuning.TALL_BYTES):
        if power_of_two(features / (4 * items)) <= largest_team(512, tuning.NARROWEST_TALL_BYTES):
            threads, items = 512, 4 * items
            team = power_of_two(features / items)
        else:  # read twice; few rows need larger teams to fill the card
            enough = min(power_of_two(tuning.TALL_THREADS * pack / length), largest_team(256, 32))
            team = max(largest_team(threads, tuning.STREAMED_TALL_BYTES), enough)
    team = min(team, threads)
    return RowPlan(rows, items, 1, pack > 1, threads, team, threads // team)
