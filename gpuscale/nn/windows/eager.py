"""Calls that may read a tensor's memory, and whose statistics need no gradient."""

from typing import Any

import torch
from torch import Tensor

from gpuscale.nn.windows.fused import fused
from gpuscale.nn.windows.on_cpu import on_cpu
from gpuscale.nn.windows.operators import Job, by_operators
from gpuscale.nn.windows.stats import WindowStats


def unrecorded(x: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor, WindowStats]:
    """x needs no gradient."""
    done = None
    if x.is_cuda and x.numel():
        done = fused(x, mask, job)
    elif x.is_cpu and x.numel() and x.is_floating_point():
        done = on_cpu(x, mask, job)
    return done or by_operators(x, mask, job, detach=True)


def input_gradient(gradient: Tensor, scale: Tensor, excess: Tensor) -> Tensor:
    """With the statistics held fixed, the slope is 1 / scale by whatever route they were found."""
    return gradient / scale / (1 + excess / scale)


class WithFixedStatistics(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, mask: Tensor | None, job: Job) -> tuple[Any, ...]:
        z, stats = unrecorded(x.detach(), mask, job)
        context.save_for_backward(stats.scale, stats.scale_excess)
        context.mark_non_differentiable(*stats)
        context.set_materialize_grads(False)
        return z, *stats

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, *_: Any) -> tuple[Any, ...]:
        if gradient is None:
            return None, None, None
        return input_gradient(gradient, *context.saved_tensors), None, None
