"""A checksum of each column's values that ignores their order, batching and dtype."""

from functools import partial
from typing import Any

import numpy as np

from gpuscale.backends.cpu.threads import run
from gpuscale.backends.dispatch import beside, namespace
from gpuscale.sources.pieces import CACHED_VALUES, Index, cut
from gpuscale.typing import Array

MODULUS = 1 << 64
DEVICE_VALUES = 1 << 22
_FOLD = np.uint64(32)


def fingerprint(block: Array) -> int:
    """The sum, modulo 2**64, of a hash of every value and its column."""
    features = block.shape[1]
    odd = np.random.default_rng(0).integers(MODULUS, size=(features, 1), dtype=np.uint64) | 1
    xp = namespace(block)
    with beside(block):
        hash_piece = partial(_hash_sum, xp, block, xp.asarray(odd))
        if xp is np:
            sums = run(hash_piece, list(cut(block.shape, CACHED_VALUES // 2)))
        else:
            sums = [hash_piece(index) for index in cut(block.shape, DEVICE_VALUES)]
        return sum(map(int, sums)) % MODULUS


def _hash_sum(xp: Any, block: Array, odd: Array, index: Index) -> Array:
    bits = block[index].astype(xp.float64).view(xp.uint64)
    # A plain sum would miss changes that cancel, as integer jitter and sign flips do. The first
    # fold brings the exponent to where the product can spread it.
    bits ^= bits >> _FOLD
    bits *= odd
    bits ^= bits >> _FOLD
    bits *= bits | np.uint64(1)
    return bits.sum()
