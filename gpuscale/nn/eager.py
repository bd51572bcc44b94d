"""Calls that record nothing: the quickest way to map tensors of one shape, layout and dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpuscale.backends.dispatch import cuda_problem
from gpuscale.backends.torch.bridge import NUMPY_DTYPES, current_stream
from gpuscale.floats import FLOAT32
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.torch_tensors import TorchTensor
from gpuscale.maps import Map
from gpuscale.nn.direct import direct_form

Plan: TypeAlias = Callable[[Tensor], Tensor]


def is_untraced(x: Tensor) -> bool:
    """Whether no forward-mode gradient, `torch.func` transform or tracer sees the operators."""
    return (
        type(x) is Tensor
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
        and not (torch._C._len_torch_dispatch_stack() and _is_making_fx_graph())
    )


def _is_making_fx_graph() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def _can_prepare_kernels(x: Tensor) -> bool:
    # Preparing uploads tables, which a stream cannot do while it is captured.
    return (
        x.is_cuda
        and not torch.cuda.is_current_stream_capturing()
        and not cuda_problem(x.get_device())
    )


def make_plan(map: Map, x: Tensor, axis: int, result: torch.dtype) -> Plan | None:
    """None where only torch's own operators can serve."""
    if not x.numel() or not (x.is_cpu or _can_prepare_kernels(x)):
        return None
    options = InputOptions("ScalerLayer", x.device.type, axis)

    def by_backend(x: Tensor) -> Tensor:
        data = TorchTensor(x, options, result)
        with data.scope():
            out: Tensor = data.apply(map, copy=True, check=False)[0]
        return out

    if x.is_cpu:
        return _direct_plan(map, x, axis, result, by_backend)
    data = TorchTensor(x, options, result)
    if not x.permute(data.order).is_contiguous():
        return by_backend
    return _fused_plan(map, x, data.block_shape, result, by_backend)


def _direct_plan(map: Map, x: Tensor, axis: int, result: torch.dtype, otherwise: Plan) -> Plan:
    precision = map.precision(NUMPY_DTYPES[x.dtype], NUMPY_DTYPES[result])
    working = torch.float32 if precision == FLOAT32 else torch.float64
    key = ("torch", precision, axis, x.ndim)
    if key not in map.cache:
        map.cache[key] = direct_form(map, precision, axis, x.ndim)
    direct, widen, narrow = map.cache[key], x.dtype != working, result != working

    def run(x: Tensor) -> Tensor:
        z: Tensor | None = direct(x.to(working) if widen else x)
        return otherwise(x) if z is None else z.to(result) if narrow else z

    return otherwise if direct is None else run


def _fused_plan(
    map: Map, x: Tensor, shape: tuple[int, int, int], result: torch.dtype, otherwise: Plan
) -> Plan:
    """One launch from raw pointers. Every step counts here, so torch's private calls are used."""
    from gpuscale.backends.cuda.mapping import prepare
    from gpuscale.backends.cuda.tuning import PACK_BYTES

    gpu = x.get_device()
    job = (map, shape, NUMPY_DTYPES[x.dtype], NUMPY_DTYPES[result], gpu)
    with torch.cuda.device(gpu):
        launch = prepare(*job)
    current_gpu, raw_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    allocate = torch.empty_like if result == x.dtype else partial(torch.empty_like, dtype=result)
    streams: dict[int, Any] = {}

    def run(x: Tensor) -> Tensor:
        if current_gpu() != gpu or x.is_neg():
            return otherwise(x)
        handle = raw_stream(gpu)
        if handle not in streams:
            streams[handle] = current_stream(gpu)
        address, out = x.data_ptr(), allocate(x)
        kernel = prepare(*job, aligned=False) if address % PACK_BYTES else launch
        kernel(address, out.data_ptr(), streams[handle])
        return out

    return run
