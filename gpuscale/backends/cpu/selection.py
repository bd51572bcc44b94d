"""Exact column quantiles: by a sieve where that is faster or memory demands it, else by sorting."""

import numpy as np

from gpuscale.backends.cpu.sieve import bracket_levels, sieve_quantiles
from gpuscale.backends.cpu.sorting import ranked_dtype, sort_quantiles
from gpuscale.backends.cpu.tiles import arrange
from gpuscale.summaries import Levels
from gpuscale.typing import Floats

SIEVE_ROWS, SIEVE_VALUES = 1 << 14, 1 << 18
"""Shorter columns and smaller blocks are sorted."""
SIEVE_SHARE = 0.3
"""So are columns of which the brackets would hold more than this."""
SPARE_BYTES = 40 << 20
"""Copies of the data may take this much, and a fifth of the data's size."""


def quantiles(block: np.ndarray, levels: Levels, center: Floats | None) -> Floats:
    (block,) = arrange(block)
    rows, budget = block.shape[0] * block.shape[2], SPARE_BYTES + block.nbytes // 5
    too_long = rows * ranked_dtype(block, center).itemsize > budget
    sieve = too_long or (
        rows >= SIEVE_ROWS
        and block.size >= SIEVE_VALUES
        and bracket_levels(levels, rows, 1)[1].sum() <= SIEVE_SHARE
    )
    return (sieve_quantiles if sieve else sort_quantiles)(block, levels, center, budget)
