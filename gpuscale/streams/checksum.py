"""A checksum of a block's values, whose total ignores the order and batching of the rows."""

import numpy as np

from gpuscale.backends.arrays import beside, namespace
from gpuscale.backends.cpu.threads import run
from gpuscale.sources.pieces import CACHED_VALUES, Index, cut
from gpuscale.typing import Array

MODULUS = 1 << 64
DEVICE_VALUES = 1 << 22
_HALF = np.uint64(32)


def checksum(block: Array) -> int:
    """The sum, modulo 2**64, of a hash of every value and its column, whatever the dtype."""
    xp = namespace(block)
    pieces = list(cut(block.shape, CACHED_VALUES // 2 if xp is np else DEVICE_VALUES))
    odd = np.random.default_rng(0).integers(MODULUS, size=(block.shape[1], 1), dtype=np.uint64) | 1

    def hash_sum(index: Index) -> int:
        bits = block[index].astype(xp.float64).view(xp.uint64)
        # Round numbers differ only in high bits: folded down, the product spreads them.
        bits ^= bits >> _HALF
        bits *= factors[: len(bits), :, : bits.shape[2]]
        # A linear hash would miss changes that cancel, as integer jitter and sign flips do.
        bits *= bits >> _HALF
        return int(bits.sum())

    with beside(block):
        # Laid out like a piece, because broadcasting over short rows is slow.
        factors = xp.empty_like(block[pieces[0]], xp.uint64)
        factors[...] = xp.asarray(odd)
        return sum((run if xp is np else map)(hash_sum, pieces)) % MODULUS
