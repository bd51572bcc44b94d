"""Which work is sure to end before which, as vector clocks.

A clock maps each stream to how many of its operations are known to have ended. The host has one
clock for all its threads.
"""

from tests.emulator import card


def join(clock, other):
    for stream, count in other.items():
        clock[stream] = max(clock.get(stream, 0), count)


def covers(clock, other):
    return all(clock.get(stream, 0) >= count for stream, count in other.items())


class Clocks:
    def __init__(self):
        self.host = {}
        self._streams = {}

    def before(self, stream):
        """What must end before work that is queued on the stream now can start."""
        clock = dict(self.host)
        for other, its_clock in list(self._streams.items()):
            if other == stream or _ordered_implicitly(stream, other):
                join(clock, its_clock)
        return clock

    def advance(self, stream, awaited=None):
        """Queue one operation, which also waits for the clock `awaited`. Returns its clock."""
        clock = self.before(stream)
        join(clock, awaited or {})
        clock[stream] = clock.get(stream, 0) + 1
        self._streams[stream] = clock
        return clock

    def of_device(self, device):
        clock = {}
        for stream, its_clock in list(self._streams.items()):
            if stream.device == device:
                join(clock, its_clock)
        return clock


def _ordered_implicitly(one, other):
    """A device's default stream takes turns with its streams that are not non-blocking."""
    both_block = one.blocking and other.blocking and one.device == other.device
    return both_block and card.DEFAULT_STREAM in (one.handle, other.handle)
