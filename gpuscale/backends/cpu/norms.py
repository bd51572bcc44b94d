"""`maps.UnitNorm`: each task sums some whole rows, tile by tile, and then divides them."""

from functools import partial

import numpy as np

from gpuscale import formulas
from gpuscale.backends.cpu.ops import NumpyOps
from gpuscale.backends.cpu.threads import run
from gpuscale.backends.cpu.tiles import LANES, LARGE_TILE, row_spans, spans
from gpuscale.maps import UnitNorm

SHORT_ROW = 32
"""Up to this many terms, a running float32 sum is accurate enough."""
_TRUSTED = {np.dtype(np.float32): (1e-30, 1e38), np.dtype(np.float64): (1e-290, 1e308)}
"""Sums that neither overflowed nor lost terms to underflow."""


def _totals(tile: np.ndarray, norm: str) -> np.ndarray:
    """Each row's largest magnitude, sum of magnitudes or sum of squares, as (outer, inner)."""
    short, by_row = tile.shape[1] <= SHORT_ROW, tile.shape[2] == 1
    if norm == "max":
        # NumPy is slow to reduce along a short axis that is contiguous.
        by_feature = tile.swapaxes(0, 1)
        return np.abs(by_feature, order="C" if short else "K").max(axis=0)
    if short and norm == "l2":
        return np.einsum("ofi,ofi->oi", tile, tile)
    terms = np.abs(tile) if norm == "l1" else np.square(tile)
    if short:
        return np.einsum("ofi->oi", terms)
    # Along a contiguous axis NumPy adds pairwise.
    return terms.sum(axis=1, dtype=None if by_row else np.float64)


def _normalise(
    norm: str,
    precision: np.dtype,
    block: np.ndarray,
    out: np.ndarray,
    width: int,
    rows: tuple[slice, slice],
) -> bool:
    """Returns whether the rows are finite."""
    x, z = block[rows[0], :, rows[1]], out[rows[0], :, rows[1]]
    parts = [
        _totals(x[:, features].astype(precision, copy=False), norm)
        for features in spans(x.shape[1], width)
    ]
    merge = np.maximum if norm == "max" else np.add
    total = parts[0] if len(parts) == 1 else merge.reduce(parts, dtype=np.float64)
    least, most = _TRUSTED[precision]
    norms = (np.sqrt(total) if norm == "l2" else total).astype(precision, copy=False)
    if total.min() >= least and total.max() <= most:
        np.divide(x, norms[:, None], out=z)
        return True
    outer, inner = np.nonzero(~((total >= least) & (total <= most)))
    norms[outer, inner] = 1
    finite = True
    # Dividing by 1 first copies these rows, which an in-place call then still has.
    np.divide(x, norms[:, None], out=z)
    for some in spans(len(outer), max(1, LARGE_TILE // x.shape[1])):
        hard = x[outer[some], :, inner[some]]
        if hard.any():
            finite &= bool(np.isfinite(hard).all())
            hard = formulas.unit_norm(NumpyOps(), hard.astype(np.float64), norm, axis=1)
            z[outer[some], :, inner[some]] = hard
    return finite


def apply_unit_norm(map: UnitNorm, block: np.ndarray, out: np.ndarray) -> bool:
    """Returns whether the block, which must be arranged, is finite."""
    outer, features, inner = block.shape
    length = min(inner, max(LANES // 4, LARGE_TILE // features))
    width = min(features, LARGE_TILE // length)
    rows = row_spans(outer, inner, max(length, LARGE_TILE // features))
    work = partial(_normalise, map.norm, map.precision(block.dtype, out.dtype), block, out, width)
    return all(run(work, rows))
