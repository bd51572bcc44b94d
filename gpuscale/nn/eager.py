"""Calls that record nothing: the quickest way to map tensors of one shape, layout and dtype."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpuscale.backends.dispatch import cuda_problem
from gpuscale.backends.torch.sweeps import TensorSweeps
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.torch_tensors import TorchTensor
from gpuscale.maps import Map, Pointwise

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
    return by_backend


def _direct_plan(map: Map, x: Tensor, axis: int, result: torch.dtype, otherwise: Plan) -> Plan:
    if not isinstance(map, Pointwise):
        return otherwise
    sweeps = TensorSweeps(map, x.dtype, result, axis, x.ndim)
    return lambda x: otherwise(x) if (z := sweeps(x)) is None else z
