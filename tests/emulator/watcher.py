"""Runs with CuPy's pool on, and reports what a GPU could get wrong for lack of an event or a wait.

Work still ends as it is queued, so a fault does not depend on timing: it is found from the order
that CUDA promises. `Watcher` has a method for each CUDA call that it follows, under CuPy's name
for it, which takes the emulator's plain function and then the call's arguments.
"""

import ctypes
import re
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import cupy
import numpy as np

from tests.emulator import blocks, card, driver, interception, limits, memory
from tests.emulator.accesses import Access, Accesses, Span
from tests.emulator.clocks import Clocks, covers, join

POLLS = 100
"""Work counts as unfinished until it has been polled this often, with nothing queued between."""
_NOT_READY = 600  # cudaErrorNotReady


class Problem(NamedTuple):
    kind: str
    """race, freed, overwritten, capture or device"""
    message: str


class Operation(NamedTuple):
    name: str
    run: Callable[[], None]
    spans: list[Span]
    """What it may touch. It counts as writing what it changes, and else as reading."""
    target: Span | None = None
    """What it writes even if nothing changes."""


class Watcher:
    def __init__(self):
        self.problems = []
        self.lock = threading.RLock()
        self._clocks = Clocks()
        self._accesses = Accesses(self._report)
        self._events = {}  # A clock, or the list of operations of the capture that recorded it.
        self._captures = {}  # The operations so far, by stream.
        self._graphs = {}
        self._polls = Counter()
        self._tracked = []

    def take(self):
        """The kinds of problem found so far, which then no longer fail the test."""
        kinds = {problem.kind for problem in self.problems}
        self.problems.clear()
        return kinds

    def track(self, address, size, device=0):
        """Follow another framework's memory too, such as a CPU tensor posing as a CUDA one."""
        self._tracked.append(blocks.add(blocks.Block(address, size, device)))

    def finish(self):
        for device in range(limits.DEVICES):
            self._host_learns(self._clocks.of_device(device))
        for block in self._tracked:
            blocks.remove(block.start)

    def _report(self, kind, message):
        self.problems.append(Problem(kind, f"{message}; found at {_caller()}"))

    def _refuse_in_capture(self, what):
        if self._captures:
            self._report("capture", f"{what} during a capture")

    # Memory.

    def getDevice(self, plain):
        blocks.pool_hook.install()  # A pool asks for the device first, on whichever thread.
        return plain()

    def taken_from_pool(self, block):
        self._refuse_in_capture(f"{block} was taken from a pool")

    def returned_to_pool(self, block):
        with self.lock:
            next_use = self._clocks.before(block.pool_stream)
            for access in self._accesses.unfinished(Span.whole(block), next_use)[:1]:
                self._report(
                    "freed", f"{block} went back to the pool of {block.pool_stream} during {access}"
                )

    def malloc(self, plain, *arguments):
        self._refuse_in_capture("an allocation")
        return plain(*arguments)

    hostAlloc = malloc

    def free(self, plain, address):
        self._refuse_in_capture("cudaFree")
        if (device := memory.device_of(address)) is not None:
            self._host_learns(self._clocks.of_device(device))  # cudaFree waits for the device.
        plain(address)

    def freeHost(self, plain, address):
        """The pinned pool is off so that this is called: it would reuse the block with no wait."""
        span = Span.whole(blocks.find(address))
        for access in self._accesses.unfinished(span, self._clocks.host)[:1]:
            self._report("freed", f"{span.block} was released during {access}")
        self._accesses.drop(span)
        plain(address)

    # Work.

    def launchKernel(self, plain, function, *settings):
        *shape, handle, pointers, extra = settings
        kernel, stream = driver.kernels[function], card.stream_of(handle)
        # Copies, since a graph launches long after the caller's arguments are gone.
        given = (ctypes.c_void_p * len(kernel.parameters)).from_address(pointers)
        values = [
            ctypes.create_string_buffer(ctypes.string_at(pointer, size), size)
            for pointer, (_, size) in zip(given, kernel.parameters, strict=True)
        ]
        # Any aligned word may be an address, also within a struct.
        words = {int(w) for v in values for w in np.frombuffer(v, "u8", len(v) // 8)}
        used = {blocks.find(word) for word in words} - {None}
        if stream.device != card.current.device:
            self._report("device", f"{kernel.name} went to {stream} from another device")
        for block in used:
            if not card.reaches(stream.device, block.device):
                self._report("device", f"{kernel.name} on {stream} was given {block}")

        def run():
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            plain(function, *shape, handle, ctypes.addressof(arguments), extra)

        self._queue(stream, Operation(kernel.name, run, [Span.whole(block) for block in used]))

    def memcpyAsync(self, plain, target, source, size, _kind, handle):
        self._copy(lambda: plain(target, source, size), target, size, source, size, handle)

    def memcpy(self, plain, target, source, size, _kind):
        self._copy(lambda: plain(target, source, size), target, size, source, size, None)

    def memcpyPeerAsync(self, plain, target, to, source, of, size, handle=None):
        self._copy(lambda: plain(target, to, source, of, size), target, size, source, size, handle)

    def memcpyPeer(self, plain, target, to, source, of, size):
        """Unlike the asynchronous form, it takes its turn with all work on both devices."""
        self._refuse_in_capture("a synchronous copy")
        for device in (to, of):
            self._host_learns(self._clocks.of_device(device))
        plain(target, to, source, of, size)

    def memcpy2DAsync(self, plain, target, pitch, source, source_pitch, width, height, _, handle):
        self._copy(
            lambda: plain(target, pitch, source, source_pitch, width, height),
            *(target, pitch * (height - 1) + width, source, source_pitch * (height - 1) + width),
            handle,
        )

    def memcpy2D(self, plain, *arguments):
        self.memcpy2DAsync(plain, *arguments, None)

    def memsetAsync(self, plain, address, value, size, handle=card.DEFAULT_STREAM):
        fill = Operation("a memset", lambda: plain(address, value, size), [], _span(address, size))
        self._queue(card.stream_of(handle), fill)

    memset = memsetAsync

    def _copy(self, run, target, target_size, source, source_size, handle):
        """`handle` is None for the synchronous calls."""
        stream = card.stream_of(handle or card.DEFAULT_STREAM)
        read, written = _span(source, source_size), _span(target, target_size)
        if handle is None:
            self._refuse_in_capture("a synchronous copy")
        elif stream in self._captures and not (read and written):
            self._report("capture", "a copy to or from pageable memory during a capture")
            return
        self._queue(stream, Operation("a copy", run, [read] if read else [], written))
        within_devices = all(span and span.block.device is not None for span in (read, written))
        # Even an asynchronous copy to pageable memory returns only when it has ended.
        if written is None or (handle is None and not within_devices):
            self._host_learns(self._clocks.before(stream))

    def _queue(self, stream, operation):
        self._polls.clear()
        if stream in self._captures:
            self._captures[stream].append(operation)
            return
        spans = [*operation.spans, *filter(None, [operation.target])]
        for span in spans:
            if span.block.freed:
                self._report("freed", f"{operation.name} uses {span.block} after it was freed")
                return
            if span.block.device is None:
                self._accesses.deliver(span)
        contents = [span.read() for span in spans]
        operation.run()
        clock = self._clocks.advance(stream)
        changes = [span.changed_part(old) for span, old in zip(spans, contents, strict=True)]
        for span, old, changed in zip(spans, contents, changes, strict=True):
            is_target = span is operation.target
            part = span if is_target else changed or span
            access = Access(part, is_target or bool(changed), operation.name, stream, clock[stream])
            self._accesses.add(access, clock, old[part.start - span.start :])

    # Events and waits.

    def eventRecord(self, _plain, event, handle):
        stream = card.stream_of(handle)
        in_capture = stream in self._captures
        self._events[event] = self._captures[stream] if in_capture else self._clocks.advance(stream)

    def streamWaitEvent(self, _plain, handle, event, *_):
        stream, recorded = card.stream_of(handle), self._events.get(event, {})
        if isinstance(recorded, list):
            if any(recorded is operations for operations in self._captures.values()):
                self._captures[stream] = recorded
            else:
                self._report("capture", f"{stream} waits for an event of a finished capture")
        elif stream not in self._captures:
            self._clocks.advance(stream, recorded)
        elif recorded:
            self._report("capture", "a wait for an event from outside during a capture")

    def eventSynchronize(self, plain, event):
        self._wait(self._event_clock(event))
        plain(event)

    def streamSynchronize(self, plain, handle):
        self._wait(self._clocks.before(card.stream_of(handle)))
        plain(handle)

    def deviceSynchronize(self, plain):
        self._wait(self._clocks.of_device(card.current.device))
        plain()

    def eventQuery(self, _plain, event):
        return self._poll(event, self._event_clock(event))

    def streamQuery(self, _plain, handle):
        return self._poll(handle, self._clocks.before(card.stream_of(handle)))

    def _event_clock(self, event):
        recorded = self._events.get(event, {})
        if isinstance(recorded, list):
            self._report("capture", "the host asks about an event that a capture recorded")
            return {}
        return recorded

    def _wait(self, clock):
        self._refuse_in_capture("a wait")
        self._host_learns(clock)

    def _poll(self, handle, clock):
        self._refuse_in_capture("a query of an event or a stream")
        self._polls[handle] += 1
        if self._polls[handle] >= POLLS:
            self._host_learns(clock)
        return 0 if covers(self._clocks.host, clock) else _NOT_READY

    def _host_learns(self, clock):
        join(self._clocks.host, clock)
        self._accesses.retire(self._clocks.host)

    # Graphs.

    def streamBeginCapture(self, _plain, handle, *_):
        self._captures[card.stream_of(handle)] = []

    def streamIsCapturing(self, _plain, handle):
        return int(card.stream_of(handle) in self._captures)

    def streamEndCapture(self, _plain, handle):
        operations, graph = self._captures[card.stream_of(handle)], card.new_handle()
        self._captures = {
            s: other for s, other in self._captures.items() if other is not operations
        }
        self._graphs[graph] = operations
        return graph

    def graphLaunch(self, _plain, graph, handle):
        for operation in self._graphs[graph]:
            self._queue(card.stream_of(handle), operation)


def _span(address, size):
    """None for pageable host memory."""
    block = blocks.find(address)
    return block and Span(block, address, size)


def _caller():
    """The innermost calls outside the emulator and the installed packages."""
    own = (__file__, blocks.__file__, interception.__file__, Access.ended_by.__code__.co_filename)
    frames = [
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename not in own and not re.search("/lib/python|^<frozen", frame.filename)
    ]
    return " < ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames[:4])


@contextmanager
def watching():
    """Gives a `Watcher`, and fails at the end on any problem that was not taken from it."""
    watcher, pool = Watcher(), cupy.get_default_memory_pool()
    blocks.pool_hook.install()
    cupy.cuda.set_allocator(pool.malloc)
    cupy.cuda.set_pinned_memory_allocator(None)
    interception.watcher = blocks.pool_hook.observer = watcher
    try:
        yield watcher
    finally:
        interception.watcher = blocks.pool_hook.observer = None
        watcher.finish()
        cupy.cuda.set_allocator(None)
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
        for device in range(card.visible_devices):
            with cupy.cuda.Device(device):
                pool.free_all_blocks()
    assert not watcher.problems, "\n".join(f"{kind}: {text}" for kind, text in watcher.problems)
