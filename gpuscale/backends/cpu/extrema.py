"""Column minima and maxima."""

from functools import partial

import numpy as np

from gpuscale.backends.cpu.tiles import Strip, arrange, summarise, widened
from gpuscale.summaries import Extrema


def _strip_extrema(block: np.ndarray, strip: Strip) -> np.ndarray:
    """Rows that all merge by fmax: the negated minimum, the maximum, and whether there is NaN."""
    lows, highs = [], []
    missing: np.ndarray | bool = False
    for tile in map(widened, strip.tiles(block)):
        lows.append(strip.reduce(np.fmin, tile))
        # Unlike fmax, maximum lets NaN through, which finds it at no cost.
        high = strip.reduce(np.maximum, tile)
        if (nan := np.isnan(high)).any():
            missing, high = missing | nan, strip.reduce(np.fmax, tile)
        highs.append(high)
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    return strip.finish(np.fmax, np.array([-low, high, missing | np.isnan(high)]))


def extrema(block: np.ndarray) -> Extrema:
    (block,) = arrange(block)
    found = summarise(partial(_strip_extrema, block), block, np.fmax).astype(np.float64)
    rows = block.shape[0] * block.shape[2]
    # Adding to zero turns -0.0 into 0.0: fmin and fmax may return either.
    return Extrema(rows, found[2] > 0, 0.0 - found[0], 0.0 + found[1]).require_finite()
