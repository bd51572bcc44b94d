"""The route for CUDA tensors whose statistics need no gradient: one kernel, on torch's stream."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpuscale.backends.cuda import tuning
from gpuscale.backends.torch.bridge import NUMPY_DTYPES
from gpuscale.floats import fits_float32
from gpuscale.nn.streams import Streams, can_prepare_kernels
from gpuscale.nn.windows.methods import METHODS, epsilon_of
from gpuscale.nn.windows.operators import Job, stats_dtype
from gpuscale.nn.windows.stats import WindowStats
from gpuscale.scalers import noise

Affine: TypeAlias = tuple[Tensor, Tensor, int]
"""A contiguous weight and bias of one dtype, and the axis of x that they run along."""
Route: TypeAlias = Callable[[Tensor, Tensor | None, Affine | None], tuple[Tensor, WindowStats]]

MOST_ROUTES = 1024
MOST_WINDOWS = 1 << 30
"""The kernel counts windows in 32 bits."""

_routes: dict[Any, Route | None] = {}


def fused(
    x: Tensor, mask: Tensor | None, job: Job, affine: Affine | None = None
) -> tuple[Tensor, WindowStats] | None:
    """None where the kernel cannot serve."""
    key = (
        *(job, x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % tuning.PACK_BYTES),
        None if mask is None else (mask.shape, mask.stride()),
        affine and (affine[0].dtype, affine[2]),
    )
    if key not in _routes:
        if not can_prepare_kernels(x):
            return None
        if len(_routes) >= MOST_ROUTES:
            _routes.clear()
        _routes[key] = _route(x, mask, job, affine)
    route = _routes.get(key)
    return route and route(x, mask, affine)


def kernel_rules(job: Job, dtype: torch.dtype) -> tuple[float, ...]:
    """`WindowRules` in kernels/windows/scale.cu."""
    epsilon = epsilon_of(dtype)
    of_values = noise.rounding_noise(epsilon) * METHODS[job.method].share
    residues = map(noise.rounding_noise, (min(epsilon, noise.EPSILON_32), noise.EPSILON_64))
    return tuple(map(float, (noise.OF_STATISTICS, of_values, *residues, math.sqrt(job.eps))))


def _merged(
    axes: Sequence[int], shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[tuple[int, list[int]]]:
    """These axes as few as possible: each with its length, and its stride in every array."""
    merged: list[tuple[int, list[int]]] = []
    for axis in axes:
        length, steps = shape[axis], [of_array[axis] for of_array in strides]
        if merged and merged[-1][1] == [step * length for step in steps]:
            merged[-1] = merged[-1][0] * length, steps
        elif length > 1:
            merged.append((length, steps))
    return merged


def _route(x: Tensor, mask: Tensor | None, job: Job, affine: Affine | None) -> Route | None:
    import cupy

    from gpuscale.backends.cuda.windows import WindowLaunch

    result, real, gpu, nowhere = job.result, stats_dtype(x), x.get_device(), [0] * x.ndim
    strides = [
        x.stride(),
        torch.empty_like(x, device="meta").stride(),
        nowhere if mask is None else mask.expand(x.shape).stride(),
        [int(axis == affine[2]) for axis in range(x.ndim)] if affine else nowhere,
    ]
    kept = [axis for axis in range(x.ndim) if axis not in job.dims]
    across = _merged(kept, x.shape, strides)
    along = _merged(sorted(job.dims, key=x.stride, reverse=True), x.shape, strides)
    if len(across) > 2 or len(along) != 1:
        return None
    padding = [(1, [0] * len(strides))] * (2 - len(across))
    lengths, by_axis = zip(*padding, *across, *along, strict=True)
    if (
        lengths[2] > tuning.WINDOW_STEPS
        or lengths[0] * lengths[1] > MOST_WINDOWS
        or by_axis[2][3]  # The weights change within a window.
        or not (x.is_floating_point() or fits_float32(NUMPY_DTYPES[x.dtype]))
    ):
        return None
    dtypes = [
        NUMPY_DTYPES[dtype] for dtype in (x.dtype, result, affine[0].dtype if affine else real)
    ]
    by_array, rules = list(zip(*by_axis, strict=True)), kernel_rules(job, x.dtype)
    with cupy.cuda.Device(gpu):
        is_aligned = x.data_ptr() % tuning.PACK_BYTES == 0
        launch = WindowLaunch(job.method, lengths, by_array, dtypes, rules, gpu, is_aligned)
    shape = [len(WindowStats._fields)] + [x.shape[a] if a in kept else 1 for a in range(x.ndim)]
    stream, device = Streams(gpu).current, x.device

    def run(x: Tensor, mask: Tensor | None, affine: Affine | None) -> tuple[Tensor, WindowStats]:
        z, stats = torch.empty_like(x, dtype=result), torch.empty(shape, dtype=real, device=device)
        weight, bias = (affine[0].data_ptr(), affine[1].data_ptr()) if affine else (None, None)
        observed = None if mask is None else mask.data_ptr()
        addresses = x.data_ptr(), observed, weight, bias, z.data_ptr(), stats.data_ptr()
        if torch._C._cuda_getDevice() == gpu:
            launch(addresses, stream())
        else:
            with cupy.cuda.Device(gpu):
                launch(addresses, stream())
        return z, WindowStats(*stats.unbind())

    return run
