"""A map's table on a GPU, kept for as long as any stream may read it.

CuPy's pool gives a freed block to the next request on the stream that allocated it. That is safe
for work on this stream alone, so a table that other streams have used is retired, and freed only
once they have passed it.
"""

import threading
import weakref
from collections import deque
from typing import Any

import cupy
import numpy as np

from gpuscale.maps.base import Table
from gpuscale.typing import Array

_retired: deque[tuple[Array, list[Any]]] = deque()
"""Tables with the streams that used them. A finaliser may run amid a capture, so it only queues."""
_draining: list[tuple[Array, list[Any]]] = []
"""Tables with an event on each of those streams."""
_captured: list[Array] = []
"""Tables that a CUDA graph reads. Nothing tells when a graph dies, so they are never freed."""
_lock = threading.Lock()


class DeviceTable:
    """Uploaded without a wait, on the current device and stream."""

    def __init__(self, table: Table) -> None:
        stream = cupy.cuda.get_current_stream()
        if stream.is_capturing():
            raise RuntimeError(
                "A scaler cannot upload its statistics while a CUDA graph is captured: call it "
                "once before the capture."
            )
        _free_retired()
        # The current allocator may be torch's, or a pool that ends with this call.
        with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
            self._memory = cupy.asarray(np.concatenate(list(table.values()), axis=None))
        self._uploaded = cupy.cuda.Event(disable_timing=True)
        self._uploaded.record(stream)
        self._streams, self._is_captured = {stream.ptr: stream}, False
        weakref.finalize(self, _retire, self._memory, self._streams).atexit = False

        self.addresses, address = [], self._memory.data.ptr
        """Of the rows, in the table's order."""
        for row in table.values():
            self.addresses.append(address)
            address += row.nbytes

    def use_on(self, stream: Any, may_be_captured: bool) -> None:
        """Call before each launch that reads the table."""
        if may_be_captured and stream.is_capturing():
            if not self._is_captured:
                self._is_captured = True
                _captured.append(self._memory)
        elif stream.ptr not in self._streams:
            stream.wait_event(self._uploaded)
            self._streams[stream.ptr] = stream


def _retire(memory: Array, streams: dict[int, Any]) -> None:
    if len(streams) > 1:
        _retired.append((memory, list(streams.values())))


def _free_retired() -> None:
    if not (_retired or _draining):
        return
    with _lock:
        for _ in range(len(_retired)):
            memory, streams = _retired.popleft()
            with memory.device:
                if any(stream.is_capturing() for stream in streams):
                    _retired.append((memory, streams))
                else:
                    _draining.append((memory, [stream.record() for stream in streams]))
        _draining[:] = [each for each in _draining if not all(event.done for event in each[1])]
