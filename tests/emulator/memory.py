"""Device and pinned memory, taken from the C heap so that ASan guards each allocation."""

import ctypes
from typing import NamedTuple

from cupy_backends.cuda.api import runtime

from tests.emulator import limits

_libc = ctypes.CDLL(None)
_libc.memalign.restype = ctypes.c_void_p
_libc.memalign.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
_libc.free.argtypes = (ctypes.c_void_p,)

_UNREGISTERED, _PINNED, _DEVICE = range(3)  # cudaMemoryType


class Copy(NamedTuple):
    size: int
    from_device: bool
    to_device: bool


class Heap:
    def __init__(self):
        self.sizes = {}
        self._free = _libc.free  # module globals may be gone when CuPy frees its last arrays

    def allocate(self, size, *_):
        address = _libc.memalign(256, size)
        ctypes.memset(address, 0xFF, size)  # uninitialised memory reads as NaN, or -1
        self.sizes[address] = size
        return address

    def free(self, address, *_):
        if self.sizes.pop(address, None) is not None:
            self._free(address)

    def __contains__(self, address):
        return any(start <= address < start + size for start, size in self.sizes.copy().items())


device, pinned = Heap(), Heap()
copies = []


def _memory_info():
    return limits.MEMORY_BYTES - sum(device.sizes.copy().values()), limits.MEMORY_BYTES


def _malloc(size, *_):
    if size > _memory_info()[0]:
        raise runtime.CUDARuntimeError(2)  # cudaErrorMemoryAllocation
    return device.allocate(size)


def _memory_type(address):
    return _DEVICE if address in device else _PINNED if address in pinned else _UNREGISTERED


def _copy_rows(target, target_pitch, source, source_pitch, width, height, *_):
    copies.append(Copy(width * height, source in device, target in device))
    for row in range(height):
        ctypes.memmove(target + row * target_pitch, source + row * source_pitch, width)


def _copy(target, source, size, *_):
    _copy_rows(target, size, source, size, size, 1)


def _fill(address, value, size, *_):
    ctypes.memset(address, value, size)


RUNTIME_FUNCTIONS = {
    "malloc": _malloc,
    "free": device.free,
    "hostAlloc": pinned.allocate,
    "freeHost": pinned.free,
    "memGetInfo": _memory_info,
    "pointerGetMemoryType": _memory_type,
    "pointerGetAttributes": lambda at: runtime.PointerAttributes(0, at, at, _memory_type(at)),
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memcpy2D": _copy_rows,
    "memcpy2DAsync": _copy_rows,
    "memset": _fill,
    "memsetAsync": _fill,
}
