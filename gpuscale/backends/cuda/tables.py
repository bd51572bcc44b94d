"""A map as the kernels know it: the name of its formula, and its tables on a device."""

from typing import Any

import cupy
import numpy as np

from gpuscale.backends.cuda.kernels import template
from gpuscale.floats import FLOAT64
from gpuscale.maps import Affine, Log, Map, Power, Quantile, edge_bits
from gpuscale.typing import Array


def formula(map: Map, source: np.dtype[Any], result: np.dtype[Any], offset: str = "int") -> str:
    real = map.precision(source, result)
    if isinstance(map, Quantile):
        return template("Ranks", real, map.inverse, map.normal, offset)
    if isinstance(map, Power):
        return template("Power", real, map.inverse, map.sides, edge_bits(source))
    if isinstance(map, Affine):
        return template("Affine", real, map.inverse, map.clip is not None and not map.inverse)
    return template("Log", real, map.inverse)


def on_device(
    map: Map, source: np.dtype[Any], result: np.dtype[Any], device: int
) -> tuple[Array, Array | None]:
    """The table to compute with, and the float64 one for values that float32 cannot do."""
    real = map.precision(source, result)
    if isinstance(map, Quantile):
        return _uploaded(map, device, real, source), None
    return _uploaded(map, device, real), _uploaded(map, device, FLOAT64)


def _uploaded(map: Map, device: int, *dtypes: np.dtype[Any]) -> Array:
    key = ("cuda table", device, *dtypes)
    if key not in map.cache:
        # Blocking, because the next call may be on another stream.
        map.cache[key] = cupy.asarray(_host_table(map, *dtypes), blocking=True)
    return map.cache[key]


def _host_table(map: Map, *dtypes: np.dtype[Any]) -> np.ndarray:
    assert isinstance(map, Affine | Log | Power | Quantile)
    table = map.table(*dtypes)
    if isinstance(map, Affine):
        return np.concatenate([table.ravel(), map.output_range(*dtypes)])
    # The kernels take a quantile and the next, even if there is only one.
    return table.repeat(2, axis=0) if len(table) == 1 else table


def hand_over(old: Map, new: Map) -> None:
    """Write a map's tables over those of one it replaces, which captured graphs still read."""
    for key, held in old.cache.items():
        if key[0] == "cuda table" and (table := _host_table(new, *key[2:])).shape == held.shape:
            with held.device:
                held.device.synchronize()
                held.set(np.ascontiguousarray(table))
                held.device.synchronize()
            new.cache[key] = held
