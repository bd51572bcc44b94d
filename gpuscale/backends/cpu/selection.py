"""Exact column quantiles."""

import numpy as np

from gpuscale.backends.cpu.extrema import extrema
from gpuscale.backends.cpu.threads import run
from gpuscale.backends.cpu.tiles import TILE, spans, widened
from gpuscale.summaries import Levels, interpolate
from gpuscale.typing import Floats


def quantiles(block: np.ndarray, levels: Levels, center: Floats | None) -> Floats:
    extrema(block)
    rows = block.shape[0] * block.shape[2]

    def work(features: slice) -> Floats:
        columns = widened(block[:, features].transpose(1, 0, 2).copy()).reshape(-1, rows)
        if center is not None:
            columns = np.abs(columns - center[features, None])
        columns.sort()
        count = rows - np.isnan(columns).sum(axis=1)
        rank, fraction = levels.ranks(count)
        each = np.arange(len(columns))
        lower, upper = columns[each, rank], columns[each, rank + (fraction > 0)]
        return interpolate(lower.astype(np.float64), upper.astype(np.float64), fraction)

    return np.hstack(run(work, spans(block.shape[1], max(1, TILE // rows))))
