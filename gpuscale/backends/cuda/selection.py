"""Exact quantiles on the current device: sizes the work of kernels/select/ and runs it."""

import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuscale.backends.cuda import statistics, tuning
from gpuscale.backends.cuda.kernels import Kernel, card, kernel, struct
from gpuscale.backends.cuda.layout import (
    Geometry,
    Layout,
    even_share,
    power_of_two,
    tiled_launch,
    widest_tile,
)
from gpuscale.floats import FLOAT32, FLOAT64, fits_float32
from gpuscale.summaries import Levels
from gpuscale.typing import Array, Floats

_TARGET_WORDS = 4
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


class Binning(NamedTuple):
    intervals: int
    parts: int
    keyed: bool = False

    @property
    def bins(self) -> int:
        return self.intervals * self.parts

    def shared_bytes(self, key: np.dtype[Any]) -> int:
        """What one column takes; see `Bins` in kernels/select/bins.cuh."""
        return self.intervals * (self.parts + 3) * key.itemsize


class Work(NamedTuple):
    """Some columns, and the device arrays that last through their rounds."""

    block: Array
    centers: Array | None
    splitters: Array
    answers: Array
    counts: Array
    status: Array


def quantiles(block: Array, levels: Levels, center: Floats | None) -> Floats:
    selection = Selection(block, levels, centred=center is not None)
    features = block.shape[1]
    out = cupy.empty((len(levels.numerators), features))
    centers = None if center is None else cupy.asarray(center)
    # As many columns at once as the work space allows: all of them, unless rows are few.
    for start in range(0, features, selection.columns):
        columns = slice(start, start + selection.columns)
        finite = selection.run(
            block[:, columns], None if centers is None else centers[columns], out[:, columns]
        )
        if not finite:
            statistics.extrema(block)  # names the column
    result: Floats = out.get()
    return result


class Selection:
    def __init__(self, block: Array, levels: Levels, centred: bool) -> None:
        self.device, self.source = block.device.id, block.dtype
        self.real = FLOAT32 if fits_float32(block.dtype) and not centred else FLOAT64
        self.key = np.dtype(f"u{self.real.itemsize}")
        self.numerators = cupy.asarray(levels.numerators, FLOAT64)
        count = len(levels.numerators)
        linear = int(levels.method == "linear")
        self.levels = struct(self.numerators.data.ptr, float(levels.denominator), count, linear)
        self.targets = 2 * count

        geometry = Geometry.of_block(block)
        self.rows = geometry.rows
        self.whole = self.rows <= min(max(tuning.SORTED_ROWS, self.targets), tuning.LARGEST_SAMPLE)
        self.binning = self._first_binning(geometry, count)
        self.later = Binning(
            *(tuning.LATER_FEW if count <= tuning.FEW_LEVELS else tuning.LATER_MANY), keyed=True
        )

        # A share of X for work space; few levels need far less than they may have.
        share = 0.2 if count <= tuning.FEW_LEVELS else 0.4
        budget = tuning.WORK_BYTES + int(share * block.nbytes)
        expected = 2 * self.rows * count // self.binning.bins
        wanted = min(max(expected, self.rows // 16, 64), self.rows // 3 + 64)
        self.capacity = min(wanted, budget * 3 // 4 // self.key.itemsize, 1 << 30)
        bins = max(self.binning.bins, self.later.bins)
        self.room = self.capacity + 2 * min(self.targets, bins)
        self.splitters = 0 if self.whole else max(self.binning.intervals, self.later.intervals) + 1
        column_bytes = (self.targets + self.splitters) * self.key.itemsize + 8
        if not self.whole:
            column_bytes += self.room * self.key.itemsize + self.targets * 4 * (_TARGET_WORDS + 1)
            column_bytes += 12 * bins
        most = max(budget // column_bytes, 1)
        self.columns = even_share(geometry.features, most)

    def _first_binning(self, geometry: Geometry, levels: int) -> Binning:
        """Enough bins that the wanted ones hold a small share of the rows."""
        few = levels <= tuning.FEW_LEVELS
        intervals = tuning.FEW_INTERVALS if few else tuning.MANY_INTERVALS
        needed = min(tuning.BINS_PER_LEVEL * levels, self.rows // 2, tuning.MOST_BINS)
        binning = Binning(intervals, power_of_two(max(needed, tuning.FEWEST_BINS) / intervals))
        limit = card(self.device).shared_bytes
        while binning.shared_bytes(self.key) > limit:
            binning = Binning(intervals, binning.parts // 2)
        tile = widest_tile(geometry, binning.shared_bytes(self.key), limit)
        while binning.bins < min(self.rows // tuning.ROWS_PER_BIN, tuning.MOST_BINS):
            finer = Binning(intervals, 2 * binning.parts)
            if tile * finer.shared_bytes(self.key) > limit // 3:
                break
            binning = finer
        return binning

    def _kernel(self, name: str, *arguments: object) -> Kernel:
        return kernel(self.device, f"select/{_FILES[name]}.cu", name, *arguments)

    def run(self, block: Array, centers: Array | None, out: Array) -> bool:
        """Fill `out`, unless the block holds infinity. Returns whether it did."""
        features, binning, fullest = block.shape[1], self.binning, tuning.FULLEST_BIN
        work = Work(
            block,
            centers,
            splitters=cupy.empty((features, self.splitters), self.key),
            answers=cupy.empty((features, self.targets), self.key),
            counts=cupy.empty(features, np.int64),
            status=cupy.zeros(3, np.uint64),
        )
        self._sort_sample(work)
        if not self.whole:
            targets = cupy.empty((features, self.targets, _TARGET_WORDS), np.uint32)
            gathered = cupy.empty((features, self.room), self.key)
        while True:
            if not self.whole:
                self._gather(work, binning, fullest, targets, gathered)
                self._pick(work, binning, targets, gathered)
            self._kernel("blend_ranks", self.real).spread(
                out.size, 256, work.answers, work.counts, features, self.levels,
                out, out.strides[0] // out.itemsize,
            )  # fmt: skip
            saw_infinity, still_open, _ = work.status.get()
            if saw_infinity or not still_open:
                return not saw_infinity
            # This ends: ever fuller bins are gathered, and the few too full for that narrow.
            binning, fullest = self.later, min(4 * fullest, 1 << 31)
            self._kernel("narrow_bins", self.real).spread(
                features, 32, targets, work.answers, features, self.targets, gathered,
                self.room, binning.intervals, work.splitters,
            )  # fmt: skip
            work.status.fill(0)

    def _sort_sample(self, work: Work) -> None:
        geometry, intervals = Geometry.of_block(work.block), self.binning.intervals
        sample = max(tuning.SMALLEST_SAMPLE, tuning.SAMPLE_PER_INTERVAL * intervals)
        size = power_of_two(self.rows if self.whole else min(sample, self.rows // 2))
        self._kernel("sort_sample", self.source, self.real)(
            geometry.features, min(max(size // 4, 32), 512),
            work.block, Layout(geometry).packed(), work.centers, size, intervals, self.levels,
            work.splitters, work.answers, work.counts, work.status,
            shared=size * self.key.itemsize,
        )  # fmt: skip

    def _gather(
        self, work: Work, binning: Binning, fullest: int, targets: Array, gathered: Array
    ) -> None:
        features = work.block.shape[1]
        totals = cupy.zeros((features, binning.bins), np.uint64)
        cursors = cupy.empty(totals.shape, np.uint32)
        self._read(work, binning, "count_bins", totals, work.status)
        self._kernel("plan_bins", self.key)(
            features, math.gcd(binning.bins, tuning.PLAN_THREADS),
            totals, binning.bins, binning.parts, self.levels, work.answers,
            min(fullest, self.capacity), self.capacity, self.room, int(not binning.keyed),
            cursors, gathered, targets, work.counts,
        )  # fmt: skip
        self._read(work, binning, "gather_bins", cursors, gathered, self.room)

    def _read(self, work: Work, binning: Binning, name: str, *outputs: Any) -> None:
        geometry = Geometry.of_block(work.block)
        read = self._kernel(
            name,
            self.source,
            self.real,
            binning.keyed,
            binning.intervals,
            tuning.SELECT_BATCH[self.real.itemsize],
        )
        column_bytes = binning.shared_bytes(self.key)
        tile = widest_tile(geometry, column_bytes, read.card.shared_bytes)
        launch = tiled_launch(geometry, read, tile, binning.bins, tile * column_bytes)
        read(
            launch.blocks, launch.threads,
            work.block, launch.layout, work.centers, work.splitters, binning.parts, *outputs,
            shared=launch.shared,
        )  # fmt: skip

    def _pick(self, work: Work, binning: Binning, targets: Array, gathered: Array) -> None:
        count = work.answers.size
        lanes = min(max(power_of_two(self.rows // binning.bins // 16), 4), 32)
        long_targets = cupy.empty(count, np.uint32)
        self._kernel("pick_ranks", self.key).spread(
            count * lanes, 256, targets, count, gathered, self.room, lanes,
            lanes * tuning.KEYS_PER_LANE, work.answers, long_targets, work.status,
        )  # fmt: skip
        pick_long = self._kernel("pick_long_ranks", self.key)
        pick_long(
            min(count, pick_long.resident_blocks(1024)), 1024,
            targets, gathered, self.room, work.answers, long_targets, work.status,
        )  # fmt: skip
