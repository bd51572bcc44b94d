"""Applies a map tile by tile, and notes what it met on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gpuscale import formulas
from gpuscale.backends.base import Flags
from gpuscale.backends.cpu import ranking
from gpuscale.backends.cpu.norms import apply_unit_norm
from gpuscale.backends.cpu.ops import NumpyOps
from gpuscale.backends.cpu.tiles import TILE, Strip, arrange, run_strips
from gpuscale.maps import (
    FLOAT32,
    FLOAT64,
    NORMAL_LIMIT,
    Affine,
    Log,
    Map,
    Power,
    Quantile,
    UnitNorm,
)

Kernel: TypeAlias = Callable[[NumpyOps, np.ndarray, Any], np.ndarray]
"""Maps one tile of a strip. It may put the result in its third argument, unless that is None."""

LARGEST_EXPONENTIAL = 2.0**32
"""exp magnifies the rounding of its argument, beyond float32's tolerance for larger results."""
RANKER_QUANTILES = 1 << 17
"""Quantiles that one strip searches, so that its tables stay in cache."""
CACHED_QUANTILES = 1 << 20
"""Search tables for more quantiles than this are too large to keep between calls."""


def _cached(map: Map, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
    key = ("cpu", *key)
    if key not in map.cache:
        map.cache[key] = make()
    return map.cache[key]


def _affine_kernel(map: Affine, precision: np.dtype, strip: Strip) -> Kernel:
    def prepare() -> tuple[list[np.ndarray | None], dict[str, Any]]:
        *optional, scale = map.table(precision)
        rows = [
            None if np.all(r == idle) else r for r, idle in zip(optional, (1, 0, 0), strict=True)
        ]
        span, bias, *clip = map.output_range(precision).tolist()
        clipping = {"clip": clip} if map.clip and not map.inverse else {}
        return [*rows, scale], {"span": span, "bias": bias, **clipping}

    rows, options = _cached(map, (precision,), prepare)
    table = [None if row is None else strip.spread(row) for row in rows]
    formula: Any = formulas.affine_inverse if map.inverse else formulas.affine
    return lambda ops, x, out: formula(ops, x, table, out=out, **options)


def _curve_kernel(map: Log | Power, precision: np.dtype, strip: Strip) -> Kernel:
    table = list(strip.spread(_cached(map, (precision,), lambda: map.table(precision))))
    if isinstance(map, Log) and not map.inverse:
        return lambda ops, x, out: formulas.log(ops, x, table, out)
    formula: Any = (
        formulas.log_inverse
        if isinstance(map, Log)
        else (formulas.power_inverse if map.inverse else formulas.power)
    )

    def kernel(ops: NumpyOps, x: np.ndarray, out: Any) -> np.ndarray:
        z = formula(ops, x, table)
        if precision == FLOAT32 and np.count_nonzero(large := abs(z) > LARGEST_EXPONENTIAL):
            precise = _curve_kernel(map, FLOAT64, strip)(ops, x.astype(FLOAT64), None)
            return np.where(large, precise, z)
        return z

    return kernel


def _quantile_kernel(map: Quantile, precision: np.dtype, block: np.ndarray, strip: Strip) -> Kernel:
    def prepare() -> ranking.Ranker:
        some = Quantile(map.quantiles[:, strip.features])
        return ranking.Ranker(some.table(precision, block.dtype))

    key = (precision, block.dtype, strip.features.start, strip.features.stop)
    ranker = _cached(map, key, prepare) if map.quantiles.size <= CACHED_QUANTILES else prepare()
    guided = block.size // block.shape[1] >= ranking.BUCKETS

    def kernel(ops: NumpyOps, x: np.ndarray, out: Any) -> np.ndarray:
        below, above = ranker.rank(ops, x, strip, guided)
        return ranking.score(ops, below, above, ranker.last, map.normal, out)

    return kernel


def _inverse_quantile_kernel(map: Quantile, source: np.dtype, strip: Strip) -> Kernel:
    table = _cached(map, (), lambda: map.table(FLOAT64, source))
    limit = NORMAL_LIMIT if source.kind in "iub" else float(source.type(NORMAL_LIMIT))
    return lambda ops, z, out: ranking.values_at(ops, table, z, strip, map.normal, limit)


def _kernel(map: Map, precision: np.dtype, block: np.ndarray, strip: Strip) -> Kernel:
    if isinstance(map, Affine):
        return _affine_kernel(map, precision, strip)
    if isinstance(map, Log | Power):
        return _curve_kernel(map, precision, strip)
    assert isinstance(map, Quantile)
    if map.inverse:
        return _inverse_quantile_kernel(map, block.dtype, strip)
    return _quantile_kernel(map, precision, block, strip)


def _map_strip(
    map: Map, precision: np.dtype, block: np.ndarray, out: np.ndarray, strip: Strip
) -> int:
    kernel, ops, infinite = _kernel(map, precision, block, strip), NumpyOps(), False
    for tile, place in zip(strip.tiles(block), strip.tiles(out), strict=True):
        x = tile.astype(precision, copy=False)
        infinite |= np.count_nonzero(np.isinf(x)) > 0
        z = kernel(ops, x, place if place.dtype == precision else None)
        if z is not place:
            place[...] = z
    refusal = Flags.NO_PREIMAGE if map.inverse else Flags.BAD_INPUT
    return (Flags.BAD_INPUT.value if infinite else 0) | (refusal.value if ops.refused else 0)


def apply(map: Map, block: np.ndarray, out: np.ndarray) -> Flags:
    block, out = arrange(block, out)
    if isinstance(map, UnitNorm):
        return apply_unit_norm(map, block, out)
    precision, widest = map.precision(block.dtype, out.dtype), TILE
    if isinstance(map, Quantile):
        if map.inverse:
            precision = FLOAT64
        else:
            widest = max(1, RANKER_QUANTILES // max(len(map.quantiles), 512))
    flags = 0
    for found in run_strips(partial(_map_strip, map, precision, block, out), block, widest):
        flags |= found
    return Flags(flags)
