"""A stand-in for torch's CUDA side, so that a layer's launches run on the emulator.

Every tensor poses as a CUDA tensor, and its memory is the emulator's device memory. The streams
are like torch 2.6's, which lack `__cuda_stream__`.
"""

from contextlib import contextmanager

import cupy
import torch

from gpuscale.backends.torch.bridge import current_stream, host_view
from gpuscale.inputs import torch_tensors


class Stream:
    def __init__(self, torch_cuda, handle):
        self.torch_cuda, self.cuda_stream = torch_cuda, handle

    def for_cupy(self):
        with self.torch_cuda.stream(self):
            return current_stream(0)

    def wait_stream(self, other):
        self.for_cupy().wait_event(other.for_cupy().record())


class PretendCuda:
    def __init__(self, patch, watcher):
        self.main, self.side = Stream(self, 0x5EED), Stream(self, 0x51DE)
        self.current, self.recorded = self.main, set()
        self._watcher, self._kept = watcher, {}
        for owner, name, value in [
            (torch.Tensor, "is_cuda", True),
            (torch.Tensor, "is_cpu", False),
            (torch.Tensor, "get_device", lambda _: 0),
            (torch.Tensor, "record_stream", lambda tensor, on: self._record(tensor, on)),
            (torch.cuda, "current_stream", lambda _: self.current),
            (
                torch.cuda,
                "is_current_stream_capturing",
                lambda: self.current.for_cupy().is_capturing(),
            ),
            (torch.cuda, "caching_allocator_alloc", self._allocate),
            (torch.cuda, "caching_allocator_delete", lambda _: None),
            (torch._C, "_cuda_getDevice", lambda: 0),
            (torch._C, "_cuda_getCurrentRawStream", lambda _: self.current.cuda_stream),
            (torch_tensors, "_view", self.view),
        ]:
            patch.setattr(owner, name, value, raising=False)

    def _record(self, tensor, stream):
        self.recorded.add((tensor.data_ptr(), stream))

    def _allocate(self, size, _device, _stream):
        memory = torch.empty(size, dtype=torch.uint8)
        self.track(memory)
        return memory.data_ptr()

    def track(self, *tensors):
        """Have the watcher follow these tensors' memory, which lives to the end of the test."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self._kept:
                self._kept[storage.data_ptr()] = storage
                self._watcher.track(storage.data_ptr(), storage.nbytes())

    def view(self, tensor):
        host, storage = host_view(tensor), tensor.untyped_storage()
        memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, 0)
        pointer = cupy.cuda.MemoryPointer(memory, tensor.data_ptr() - storage.data_ptr())
        return cupy.ndarray(host.shape, host.dtype, pointer, host.strides)

    @contextmanager
    def stream(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier

    def capture(self, function):
        """The graph of a call, on a stream of its own as in `torch.cuda.graph`, and its output."""
        cupy.cuda.Device().synchronize()
        with self.stream(Stream(self, 0xCA97)):
            self.current.for_cupy().begin_capture()
            output = function()
            return self.current.for_cupy().end_capture(), output
