"""Launching CuPy's kernels over torch's memory, on torch's current stream."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gpuscale.backends.dispatch import cuda_problem
from gpuscale.backends.torch.bridge import current_stream


def can_prepare_kernels(x: Tensor) -> bool:
    """Whether x is on a GPU that CuPy can use, and no capture forbids loading a kernel."""
    return (
        x.is_cuda
        and not torch.cuda.is_current_stream_capturing()
        and not cuda_problem(x.get_device())
    )


class Streams:
    """The streams on which kernels read some tensors. torch cannot see those reads by itself."""

    def __init__(self, gpu: int, tensors: Iterable[Tensor] = ()) -> None:
        self.gpu, self._tensors = gpu, list(tensors)
        self._for_cupy: dict[int, Any] = {}
        self.used: dict[int, torch.cuda.Stream] = {}

    def current(self) -> Any:
        """torch's current stream, for CuPy. The tensors' memory outlasts what is queued on it."""
        # The public call builds a stream object, which takes longer than a launch.
        handle = torch._C._cuda_getCurrentRawStream(self.gpu)
        if handle not in self._for_cupy:
            stream = self.used[handle] = torch.cuda.current_stream(self.gpu)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._for_cupy[handle] = current_stream(self.gpu)
        return self._for_cupy[handle]

    def finish_reads(self) -> None:
        """Make the current stream wait for the others, before it overwrites the tensors."""
        for stream in self.used.values():
            torch.cuda.current_stream(self.gpu).wait_stream(stream)
