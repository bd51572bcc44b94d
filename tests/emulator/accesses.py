"""The reads and writes that may still be under way, and the races among them."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.emulator.blocks import Block
from tests.emulator.card import Stream


class Span(NamedTuple):
    block: Block
    start: int
    size: int

    @classmethod
    def whole(cls, block):
        return cls(block, block.start, block.size)

    def overlaps(self, other):
        return self.start < other.start + other.size and other.start < self.start + self.size

    def read(self):
        return ctypes.string_at(self.start, self.size)

    def write(self, content):
        ctypes.memmove(self.start, content, self.size)

    def changed_part(self, before):
        """From the first byte that differs from `before` to the last, or None."""
        changed = np.flatnonzero(np.frombuffer(self.read(), "u1") != np.frombuffer(before, "u1"))
        if not changed.size:
            return None
        return Span(self.block, self.start + int(changed[0]), int(changed[-1] - changed[0]) + 1)


@dataclass(eq=False)
class Access:
    span: Span
    writes: bool
    operation: str
    stream: Stream
    count: int
    """The operation's number in its stream."""
    host_sees: bytes | None = None
    """In pinned memory: what the host must leave there until it has waited."""
    withheld: bytes | None = None
    """In pinned memory: what was written, which the host gets once it has waited."""

    def ended_by(self, clock):
        return clock.get(self.stream, 0) >= self.count

    def __str__(self):
        return f"{'a write' if self.writes else 'a read'} by {self.operation} on {self.stream}"


class Accesses:
    def __init__(self, report):
        self._report = report
        self._open = []

    def unfinished(self, span, clock):
        """The accesses to a span that need not have ended by a clock."""
        return [a for a in self._open[:] if a.span.overlaps(span) and not a.ended_by(clock)]

    def add(self, access, clock, previous_content):
        span = access.span
        for other in self.unfinished(span, clock):
            if access.writes or other.writes:
                self._report(
                    "race",
                    f"no event or wait orders {access} after {other}, in {span.block}"
                    + (" that the pool reused" if other.span.block.freed else ""),
                )
                break
        if span.block.device is None:
            if access.writes:
                access.withheld = span.read()
                span.write(previous_content)
            access.host_sees = span.read()
        self._open.append(access)

    def deliver(self, span):
        """Bring pinned memory up to date, for a later operation of the device."""
        for access in self.unfinished(span, {}):
            self._deliver(access)

    def retire(self, host_clock):
        """Forget the accesses that the host has waited for."""
        for access in self._open[:]:
            if access.ended_by(host_clock) and access in self._open:
                self._open.remove(access)
                self._deliver(access)

    def drop(self, span):
        for access in self.unfinished(span, {}):
            self._open.remove(access)

    def _deliver(self, access):
        if access.host_sees is None or access.span.block.freed:
            return
        if access.span.read() != access.host_sees:
            self._report("overwritten", f"the host wrote to {access.span.block} during {access}")
        elif access.withheld is not None:
            access.span.write(access.withheld)
        access.host_sees = None
