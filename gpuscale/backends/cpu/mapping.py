"""Applies a map tile by tile, and notes what it met on the way."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from gpuscale import formulas
from gpuscale.backends.base import Flags
from gpuscale.backends.cpu import ranking
from gpuscale.backends.cpu.norms import apply_unit_norm
from gpuscale.backends.cpu.ops import NumpyOps, TrialOps
from gpuscale.backends.cpu.tiles import (
    HUGE,
    LARGE,
    MEDIUM,
    SMALL,
    Cut,
    Strip,
    arrange,
    packed,
    run_strips,
)
from gpuscale.floats import FLOAT32, FLOAT64
from gpuscale.maps import NORMAL_LIMIT, Affine, Log, Map, Power, Quantile, UnitNorm, edge_bits

Kernel: TypeAlias = Callable[[NumpyOps, np.ndarray, Any], np.ndarray]
"""Maps one tile of a strip. It may put the result in its third argument, unless that is None."""

RANKER_FEATURES = 128
"""Features that one strip searches, at 1,000 quantiles each: their tables stay in cache."""


def _cached(map: Map, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
    key = ("cpu", *key)
    if key not in map.cache:
        map.cache[key] = make()
    return map.cache[key]


def _affine_kernel(map: Affine, precision: np.dtype, strip: Strip) -> Kernel:
    def prepare() -> tuple[list[np.ndarray | None], dict[str, Any]]:
        shrink, center, low, scale = map.table(precision)
        span, bias, *clip = map.output_range(precision).tolist()
        # Each step is a sweep of the tile: skip those that move no result by a rounding of 1.
        if np.count_nonzero(low != 0):
            low[abs(low) * abs(span) <= abs(scale) * np.finfo(precision).eps] = 0
        steps = zip((shrink, center, low), (1, 0, 0), strict=True)
        rows = [row if np.count_nonzero(row != idle) else None for row, idle in steps]
        clipping = {"clip": clip} if map.clip and not map.inverse else {}
        return [*rows, scale], {"span": span, "bias": bias, **clipping}

    rows, options = _cached(map, (precision,), prepare)
    table = [None if row is None else strip.spread(row) for row in rows]
    formula: Any = formulas.affine_inverse if map.inverse else formulas.affine
    return lambda ops, x, out: formula(ops, x, table, out=out, **options)


def _curve(map: Log | Power, source: np.dtype) -> Callable[..., np.ndarray]:
    if isinstance(map, Log):
        return formulas.log_inverse if map.inverse else formulas.log
    if map.inverse:
        return partial(formulas.power_inverse, edge_bits=edge_bits(source))
    return formulas.power


def _curve_kernel(map: Log | Power, precision: np.dtype, source: np.dtype, strip: Strip) -> Kernel:
    def table_in(dtype: np.dtype) -> Any:
        return _cached(map, (dtype,), lambda: map.table(dtype))

    formula, table = _curve(map, source), list(strip.spread(table_in(precision)))
    if precision == FLOAT64:
        return lambda ops, x, out: formula(ops, x, table)

    def kernel(ops: NumpyOps, x: np.ndarray, out: Any) -> np.ndarray:
        trial = TrialOps()
        z = formula(trial, x, table)
        if trial.doubts:
            again = np.flatnonzero(reduce(np.logical_or, trial.doubts))
            features = strip.features.start + again // x.shape[3] % x.shape[2]
            exact = table_in(FLOAT64).take(features, axis=1)
            z.put(again, formula(ops, x.take(again).astype(FLOAT64), exact))
        return z

    return kernel


def _ranker_width(map: Quantile) -> int:
    return max(1, RANKER_FEATURES * 1000 // max(len(map.quantiles), 1000))


def _quantile_kernel(map: Quantile, precision: np.dtype, block: np.ndarray, strip: Strip) -> Kernel:
    def prepare() -> ranking.Ranker:
        some = Quantile(map.quantiles[:, strip.features], map.normal)
        return ranking.Ranker(some.table(precision, block.dtype), map.normal)

    # Large tables are kept only for calls with so few rows that building them would be the work.
    rows = block.size // block.shape[1]
    keep = block.shape[1] <= _ranker_width(map) or 4 * rows < len(map.quantiles)
    key = (precision, block.dtype, strip.features.start, strip.features.stop)
    ranker = _cached(map, key, prepare) if keep else prepare()
    return partial(ranker.score, strip, ranking.guide_pays(block))


def _inverse_quantile_kernel(map: Quantile, source: np.dtype, strip: Strip) -> Kernel:
    table = _cached(map, (), lambda: np.ascontiguousarray(map.quantiles))
    limit = NORMAL_LIMIT if source.kind in "iub" else float(source.type(NORMAL_LIMIT))
    return lambda ops, z, out: ranking.values_at(ops, table, z, strip, map.normal, limit)


def _kernel(map: Map, precision: np.dtype, block: np.ndarray, strip: Strip) -> Kernel:
    if isinstance(map, Affine):
        return _affine_kernel(map, precision, strip)
    if isinstance(map, Log | Power):
        return _curve_kernel(map, precision, block.dtype, strip)
    assert isinstance(map, Quantile)
    if map.inverse:
        return _inverse_quantile_kernel(map, block.dtype, strip)
    return _quantile_kernel(map, precision, block, strip)


def _map_strip(
    map: Map, precision: np.dtype, block: np.ndarray, out: np.ndarray, check: bool, strip: Strip
) -> tuple[bool, bool]:
    """Returns whether there was infinity, and whether there was a value outside the domain."""
    kernel, ops, infinite = _kernel(map, precision, block, strip), NumpyOps(), False
    for tile, place in zip(strip.tiles(block), strip.tiles(out), strict=True):
        x = packed(tile, precision)
        if check and np.count_nonzero(np.isinf(x)):
            infinite = True
        z = kernel(ops, x, place if place.dtype == precision else None)
        if z is not place:
            place[...] = z
    return infinite, ops.refused


def _cut(map: Map, precision: np.dtype, block: np.ndarray, out: np.ndarray) -> Cut:
    if isinstance(map, Quantile) and not map.inverse:
        # A guide makes each feature's tables about four times the size.
        return Cut(features=max(1, _ranker_width(map) // (4 if ranking.guide_pays(block) else 1)))
    if isinstance(map, Affine):
        return HUGE if out.dtype == precision else LARGE
    return MEDIUM if precision == FLOAT32 and not map.inverse else SMALL


def apply(map: Map, block: np.ndarray, out: np.ndarray, check: bool) -> Flags:
    block, out = arrange(block, out)
    if isinstance(map, UnitNorm):
        return Flags.NONE if apply_unit_norm(map, block, out) or not check else Flags.BAD_INPUT
    inverts_ranks = isinstance(map, Quantile) and map.inverse
    precision = FLOAT64 if inverts_ranks else map.precision(block.dtype, out.dtype)
    work = partial(_map_strip, map, precision, block, out, check)
    flags = Flags.NONE
    for infinite, refused in set(run_strips(work, block, _cut(map, precision, block, out))):
        if infinite:
            flags |= Flags.BAD_INPUT
        if refused and check:
            flags |= Flags.NO_PREIMAGE if map.inverse else Flags.BAD_INPUT
    return flags
