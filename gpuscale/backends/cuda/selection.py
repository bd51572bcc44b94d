"""Exact quantiles on the current device: runs the kernels in kernels/select/, round by round."""

import math
from typing import Any

import cupy
import numpy as np

from gpuscale.backends.cuda import statistics, tuning
from gpuscale.backends.cuda.kernels import Kernel, kernel, struct
from gpuscale.backends.cuda.layout import (
    WARP,
    Geometry,
    Layout,
    power_of_two,
    tiled_launch,
    widest_tile,
)
from gpuscale.backends.cuda.selection_sizes import TARGET_WORDS, SelectionSizes
from gpuscale.floats import FLOAT32, FLOAT64, float_for
from gpuscale.summaries import Levels
from gpuscale.typing import Array, Floats

_SAW_INFINITY, _STILL_OPEN, _STATUS_WORDS = 0, 1, 3
"""`Status` in kernels/select/keys.cuh."""
_FILES = {
    "sort_sample": "sample",
    "count_bins": "read",
    "gather_bins": "read",
    "plan_bins": "plan",
    "narrow_bins": "plan",
    "pick_ranks": "pick",
    "pick_long_ranks": "pick",
    "blend_ranks": "pick",
}


def quantiles(block: Array, levels: Levels, center: Floats | None = None) -> Floats:
    real = float_for(block.dtype) if center is None else FLOAT64
    count, features = len(levels.numerators), block.shape[1]
    sizes = SelectionSizes(block, count, _key_of(real))
    numerators = cupy.asarray(levels.numerators, FLOAT64)
    linear = int(levels.method == "linear")
    packed_levels = struct(numerators.data.ptr, float(levels.denominator), count, linear)
    centers = None if center is None else cupy.asarray(center)

    # The quantiles and each panel's status share an array, so that one copy brings them back.
    starts, values = range(0, features, sizes.columns), count * features
    results = cupy.zeros(values + _STATUS_WORDS * len(starts))

    def parts_of(array: Array) -> tuple[Array, Array]:
        statuses = array[values:].view(np.uint64).reshape(-1, _STATUS_WORDS)
        return array[:values].reshape(count, features), statuses

    def first_round(number: int) -> Panel:
        columns = slice(starts[number], starts[number] + sizes.columns)
        own_centers = None if centers is None else centers[columns]
        inputs = block[:, columns], own_centers, packed_levels
        return Panel(*inputs, real, sizes, out[:, columns], statuses[number])

    out, statuses = parts_of(results)
    last = len(starts) - 1
    for number in range(last):
        first_round(number)
    # Work space is for one panel, so any other that is still open has to start again.
    kept = {last: first_round(last)}
    found, reported = parts_of(results.get())
    if reported[:, _SAW_INFINITY].any():
        statistics.extrema(block)  # raises, and names the column
    for number in reversed(np.flatnonzero(reported[:, _STILL_OPEN]).tolist()):
        if number not in kept:
            kept.clear()
            statuses[number].fill(0)
        (kept.pop(number, None) or first_round(number)).finish()
    quantiles: Floats = out.get() if reported[:, _STILL_OPEN].any() else found
    return quantiles


def _key_of(real: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint32 if real == FLOAT32 else np.uint64)


class Panel:
    """Columns that are ranked together, and their work space. Making one queues its first round."""

    def __init__(
        self,
        block: Array,
        centers: Array | None,
        levels: np.void,
        real: np.dtype[Any],
        sizes: SelectionSizes,
        out: Array,
        status: Array,
    ) -> None:
        self.block, self.centers, self.levels = block, centers, levels
        self.real, self.key, self.sizes = real, _key_of(real), sizes
        self.out, self.status = out, status
        self.geometry, features = Geometry.of_block(block), block.shape[1]
        self.features = features
        self.binning, self.fullest = sizes.first, tuning.FULLEST_BIN

        self.splitters = cupy.empty((features, sizes.splitters), self.key)
        self.answers = cupy.empty((features, sizes.targets), self.key)
        self.counts = cupy.empty(features, np.int64)
        self._sort_sample()
        if not sizes.sorted_whole:
            self.targets = cupy.empty((features, sizes.targets, TARGET_WORDS), np.uint32)
            self.gathered = cupy.empty((features, sizes.room), self.key)
            self._gather()
            self._pick()
        self._blend()

    def finish(self) -> None:
        """Further rounds, which end: ever fuller bins are gathered, and the others are narrowed."""
        still_open = True
        while still_open:
            self.binning, self.fullest = self.sizes.later, min(4 * self.fullest, 1 << 31)
            self._narrow()
            self.status.fill(0)
            self._gather()
            self._pick()
            still_open = self.status.get()[_STILL_OPEN]
        self._blend()

    def _kernel(self, name: str, *arguments: object) -> Kernel:
        return kernel(self.block.data.device_id, f"select/{_FILES[name]}.cu", name, *arguments)

    def _sort_sample(self) -> None:
        size = self.sizes.sample
        self._kernel("sort_sample", self.block.dtype, self.real)(
            self.features, min(max(size // 4, WARP), 512),
            self.block, Layout(self.geometry).packed(), self.centers, size, self.binning.intervals,
            self.levels, self.splitters, self.answers, self.counts, self.status,
            shared=size * self.key.itemsize,
        )  # fmt: skip

    def _gather(self) -> None:
        binning, capacity, room = self.binning, self.sizes.capacity, self.sizes.room
        totals = cupy.zeros((self.features, binning.bins), np.uint64)
        cursors = cupy.empty(totals.shape, np.uint32)
        self._read("count_bins", totals, self.status)
        self._kernel("plan_bins", self.key)(
            self.features, math.gcd(binning.bins, tuning.PLAN_THREADS),
            totals, binning.bins, binning.parts, self.levels, self.answers,
            min(self.fullest, capacity), capacity, room, int(not binning.keyed),
            cursors, self.gathered, self.targets, self.counts,
        )  # fmt: skip
        self._read("gather_bins", cursors, self.gathered, room)

    def _read(self, name: str, *outputs: Any) -> None:
        binning, batch = self.binning, tuning.SELECT_BATCH[self.real.itemsize]
        types = self.block.dtype, self.real
        read = self._kernel(name, *types, binning.keyed, binning.intervals, batch)
        column_bytes = binning.shared_bytes(self.key)
        tile = widest_tile(self.geometry, column_bytes, read.card.shared_bytes)
        launch = tiled_launch(self.geometry, read, tile, binning.bins, tile * column_bytes)
        read(
            launch.blocks, launch.threads,
            self.block, launch.layout, self.centers, self.splitters, binning.parts, *outputs,
            shared=launch.shared,
        )  # fmt: skip

    def _pick(self) -> None:
        count, room = self.answers.size, self.sizes.room
        lanes = min(max(power_of_two(self.sizes.rows // self.binning.bins // 16), 4), WARP)
        long_targets = cupy.empty(count, np.uint32)
        self._kernel("pick_ranks", self.key).spread(
            count * lanes, 256, self.targets, count, self.gathered, room, lanes,
            lanes * tuning.KEYS_PER_LANE, self.answers, long_targets, self.status,
        )  # fmt: skip
        pick_long = self._kernel("pick_long_ranks", self.key)
        pick_long(
            min(count, pick_long.resident_blocks(1024)), 1024,
            self.targets, self.gathered, room, self.answers, long_targets, self.status,
        )  # fmt: skip

    def _narrow(self) -> None:
        self._kernel("narrow_bins", self.real).spread(
            self.features, WARP, self.targets, self.answers, self.features, self.sizes.targets,
            self.gathered, self.sizes.room, self.binning.intervals, self.splitters,
        )  # fmt: skip

    def _blend(self) -> None:
        out = self.out
        self._kernel("blend_ranks", self.real).spread(
            out.size, 256, self.answers, self.counts, self.features, self.levels,
            out, out.strides[0] // out.itemsize,
        )  # fmt: skip
