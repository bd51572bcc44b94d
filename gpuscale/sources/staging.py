"""Moving a host block through a GPU in chunks.

Two slots take turns. While threads fill one slot's pinned buffer, the other's is crossing the bus
on a stream of its own or being worked on. The pools must be in use.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from gpuscale.backends.pools import PrivatePools
from gpuscale.sources.pieces import Index, copy_rows
from gpuscale.typing import Array

THREAD_BYTES = 1 << 20
"""One thread copies slower than the bus carries, so a chunk is shared out in runs of this size."""


class _Slot:
    def __init__(self, size: int, dtype: np.dtype[Any], pools: PrivatePools) -> None:
        self._pinned, self._device = pools.pinned(size, dtype), cupy.empty(size, dtype)
        self.copied = cupy.cuda.Event(disable_timing=True)
        self.worked = cupy.cuda.Event(disable_timing=True)
        # The pool may have handed out memory that the current stream is still using.
        self.worked.record()

    def buffers(self, shape: tuple[int, ...]) -> tuple[np.ndarray, Array]:
        size = math.prod(shape)
        return self._pinned[:size].reshape(shape), self._device[:size].reshape(shape)


class DoubleBuffer:
    """Carries the chunks of one host block, in order, to the device or back from it."""

    def __init__(self, block: np.ndarray, chunks: list[Index], pools: PrivatePools) -> None:
        self._block, self._chunks = block, chunks
        self._slots = [_Slot(block[chunks[0]].size, block.dtype, pools) for _ in chunks[:2]]
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def _chunk(self, number: int) -> tuple[_Slot, np.ndarray, np.ndarray, Array]:
        slot, rows = self._slots[number % 2], self._block[self._chunks[number]]
        return slot, rows, *slot.buffers(rows.shape)

    def uploads(self) -> Iterator[Array]:
        """Each chunk on the device, to be used on the current stream until the next is taken."""
        self._send(0)
        for number in range(len(self._chunks)):
            if number + 1 < len(self._chunks):
                self._send(number + 1)
            slot, _, _, on_device = self._chunk(number)
            cupy.cuda.get_current_stream().wait_event(slot.copied)
            yield on_device
            slot.worked.record()

    def downloads(self) -> Iterator[Array]:
        """A buffer for each chunk, to be written on the current stream. Must be run to its end."""
        for number in range(len(self._chunks)):
            slot, _, pinned, on_device = self._chunk(number)
            yield on_device
            slot.worked.record()
            self.stream.wait_event(slot.worked)
            on_device.data.copy_to_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
            slot.copied.record(self.stream)
            if number:
                self._receive(number - 1)
        self._receive(len(self._chunks) - 1)

    def _send(self, number: int) -> None:
        slot, rows, pinned, on_device = self._chunk(number)
        slot.copied.synchronize()
        copy_rows(pinned, rows, THREAD_BYTES // rows.itemsize)
        self.stream.wait_event(slot.worked)
        on_device.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
        slot.copied.record(self.stream)

    def _receive(self, number: int) -> None:
        slot, rows, pinned, _ = self._chunk(number)
        slot.copied.synchronize()
        copy_rows(rows, pinned, THREAD_BYTES // rows.itemsize)


@contextmanager
def double_buffer(
    block: np.ndarray, chunks: list[Index], pools: PrivatePools
) -> Iterator[DoubleBuffer]:
    """A double buffer whose memory outlives its copies, even when the work between them fails."""
    opened = DoubleBuffer(block, chunks, pools)
    try:
        yield opened
    finally:
        opened.stream.synchronize()
