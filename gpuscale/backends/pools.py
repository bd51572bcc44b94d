"""GPU memory that a call takes for itself, and returns to the driver when it is done.

CuPy's own pools keep every block that they have handed out, where torch and JAX cannot use it.
That suits CuPy's arrays, but data from anywhere else should leave nothing behind.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np


class PrivatePools:
    """A pool of one GPU's memory and a pool of pinned memory, both emptied when this is dropped."""

    def __init__(self, gpu: int) -> None:
        import cupy

        self.gpu, self._cuda = gpu, cupy.cuda
        self._device, self._pinned = cupy.cuda.MemoryPool(), cupy.cuda.PinnedMemoryPool()
        # A pool's blocks refer to each other, so they would otherwise wait for the collector.
        weakref.finalize(self, _empty, self._device, cupy.cuda.Device(gpu)).atexit = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the GPU current, and lets this pool stand in for CuPy's, within the same limit.

        Any other allocator that the user has set, such as RMM's, stays in charge.
        """
        cuda = self._cuda
        allocator = cuda.get_allocator()
        theirs: Any = getattr(allocator, "__self__", None)

        def allocate(size: int) -> Any:
            try:
                return self._device.malloc(size)
            except MemoryError:
                theirs.free_all_blocks()  # As CuPy does when its own allocation fails.
                return self._device.malloc(size)

        with cuda.Device(self.gpu):
            if isinstance(theirs, cuda.MemoryPool):
                limit = theirs.get_limit()  # Zero stands for none.
                self._device.set_limit(size=limit and max(limit - theirs.used_bytes(), 1))
                allocator = allocate
            with cuda.using_allocator(allocator):
                yield

    def pinned(self, size: int, dtype: np.dtype[Any]) -> np.ndarray:
        """An empty host vector that the GPU can copy to and from while the host goes on."""
        return np.ndarray(size, dtype, buffer=self._pinned.malloc(size * dtype.itemsize))


def _empty(pool: Any, device: Any) -> None:
    with device:
        pool.free_all_blocks()


_shared: ContextVar[dict[int, PrivatePools]] = ContextVar("shared_pools")


def private_pools(gpu: int) -> PrivatePools:
    """New pools, or within `sharing_pools` the same ones every time."""
    pools = _shared.get({})
    if gpu not in pools:
        pools[gpu] = PrivatePools(gpu)
    return pools[gpu]


@contextmanager
def sharing_pools() -> Iterator[None]:
    """For a call that visits many batches, since pinning memory takes longer than filling it."""
    token = _shared.set(_shared.get({}))
    try:
        yield
    finally:
        _shared.reset(token)
