"""Column minima and maxima."""

from functools import partial, reduce

import numpy as np

from gpuscale.backends.cpu.tiles import HUGE, Strip, arrange, packed, summarise
from gpuscale.floats import float_for
from gpuscale.summaries import Extrema


def _strip_extrema(block: np.ndarray, strip: Strip) -> np.ndarray:
    """Rows that all merge by fmax: the negated minimum, the maximum, and whether there is NaN."""
    dtype = block.dtype if block.dtype.kind in "iub" else float_for(block.dtype)
    lows, highs, gaps = [], [], []
    for tile in strip.tiles(block):
        x = packed(tile, dtype)
        # Unlike fmax, maximum lets NaN through, which finds it at no cost.
        high = strip.reduce(np.maximum, x)
        gaps.append(np.isnan(high))
        has_nan = np.count_nonzero(gaps[-1])
        highs.append(strip.reduce(np.fmax, x) if has_nan else high)
        lows.append(strip.reduce(np.fmin if has_nan else np.minimum, x))
    merged = [reduce(np.fmin, lows), reduce(np.fmax, highs), reduce(np.logical_or, gaps)]
    lanes = np.array(merged, float_for(dtype))
    lanes[0] *= -1
    return strip.finish(np.fmax, lanes)


def extrema(block: np.ndarray) -> Extrema:
    (block,) = arrange(block)
    work = partial(_strip_extrema, block)
    low, high, gaps = summarise(work, block, np.fmax, HUGE)
    # Adding to zero widens, and turns -0.0 into 0.0: fmin and fmax may return either.
    zero = np.float64(0)
    found = Extrema(block.shape[0] * block.shape[2], gaps > 0, zero - low, zero + high)
    return found.require_finite()
