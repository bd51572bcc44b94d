"""Inputs: described as plain data, and generated where they are used."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

LAYOUTS = ("row", "column", "strided", "NCHW", "NHWC")
DTYPES = ("float32", "float64", "float16", "uint8")
KINDS = ("smooth", "tied", "sorted", "nan", "sparse")

# A hash of the index (SplitMix64) through Box-Muller, since cuRAND may not be installed.
_NORMAL_KERNEL = """
unsigned long long bits = (i + (seed << 40) + 1) * 0x9E3779B97F4A7C15ull;
bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
bits ^= bits >> 31;
T radius = ((bits >> 32) + 0.5) / 4294967296.0;
T angle = (bits & 0xFFFFFFFFull) * (6.283185307179586 / 4294967296.0);
z = sqrt(-2 * log(radius)) * cos(angle);
"""


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    layout: str = "row"
    dtype: str = "float32"
    kind: str = "smooth"
    memory: str = "host"
    container: str = "array"

    @property
    def xp(self) -> Any:
        return import_module("cupy" if self.memory == "device" else "numpy")

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "NCHW" else -1

    @property
    def features(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        traits = (self.layout, self.dtype, self.kind, self.container)
        unusual = [trait for trait in traits if trait not in ("row", "float32", "smooth", "array")]
        return " ".join(["x".join(map(str, self.shape)), *unusual])


def to_host(array: Any) -> np.ndarray:
    on_gpu = hasattr(array, "__cuda_array_interface__")
    return np.asarray(import_module("cupy").asarray(array).get() if on_gpu else array)


def _normal(source: Input, seed: int) -> Any:
    """Standard normal values in the input's shape and layout, but not yet strided."""
    dtype = np.float64 if source.dtype == "float64" else np.float32
    if source.memory == "host":
        flat = np.random.default_rng(seed).standard_normal(source.size, dtype)
    else:
        kernel = source.xp.ElementwiseKernel("uint64 seed", "T z", _NORMAL_KERNEL, "bench_normal")
        flat = kernel(np.uint64(seed), source.xp.empty(source.size, dtype))
    return flat.reshape(source.shape, order="F" if source.layout == "column" else "C")


def generate(source: Input, positive: bool) -> Any:
    """Skewed features of several sizes, of both signs unless `positive`."""
    xp = source.xp
    values = _normal(source, seed=0)
    if source.kind == "tied":
        xp.rint(values, out=values)
    elif source.kind == "sorted":
        values[...] = xp.linspace(-3, 3, len(values))[:, None]

    values *= 0.5
    xp.exp(values, out=values)
    values += 0.25 if positive else -0.75
    by_feature = xp.moveaxis(values, source.channel_axis, -1)
    by_feature *= xp.asarray(1 + np.arange(source.features) % 7, values.dtype)

    if source.kind == "nan":
        xp.copyto(values, np.nan, where=_normal(source, seed=1) > 1.2816)  # 10% missing
    elif source.kind == "sparse":
        values *= _normal(source, seed=1) > 1.6449  # 5% stored
    if source.dtype == "uint8":
        values = xp.clip(values * 20 + 60, 1, 255)
    if source.layout == "strided":
        spaced = xp.zeros((len(values), 2 * source.features), source.dtype)[:, ::2]
        spaced[...] = values
        return spaced
    return values.astype(source.dtype, copy=False)


class Container(NamedTuple):
    """How an array becomes what a user holds, and how a result becomes an array again."""

    package: str
    wrap: Callable[[Any, Any], Any]
    unwrap: Callable[[Any, Any], Any] = lambda xp, result: xp.asarray(result)


def _unsorted_csr(sparse: Any, array: np.ndarray) -> Any:
    """Each row's entries run from its last column to its first."""
    mirrored = sparse.csr_array(array[:, ::-1])
    columns = array.shape[1] - 1 - mirrored.indices
    return sparse.csr_array((mirrored.data, columns, mirrored.indptr), array.shape)


def _dense(_: Any, matrix: Any) -> Any:
    return matrix.toarray()


CONTAINERS = {
    "array": Container("numpy", lambda _, array: array),
    "pandas": Container("pandas", lambda pandas, array: pandas.DataFrame(array)),
    "polars": Container("polars", lambda polars, array: polars.from_numpy(array, orient="row")),
    "arrow": Container(
        "pyarrow", lambda arrow, array: arrow.table({f"x{i}": x for i, x in enumerate(array.T)})
    ),
    "csr": Container("scipy.sparse", lambda sparse, array: sparse.csr_array(array), _dense),
    "unsorted-csr": Container("scipy.sparse", _unsorted_csr, _dense),
    "csc": Container("scipy.sparse", lambda sparse, array: sparse.csc_array(array), _dense),
    "jax": Container("jax", lambda jax, array: jax.device_put(array, jax.devices("cpu")[0])),
    "tensor": Container(
        "torch",
        lambda torch, array: torch.from_dlpack(array),
        lambda xp, result: xp.from_dlpack(result),
    ),
    "dask": Container(
        "dask.array",
        lambda dask, array: dask.from_array(array, chunks=(-(-len(array) // 8), -1)).persist(),
    ),
}
