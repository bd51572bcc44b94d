"""The runtime's view of the devices, streams and events. All work ends as it is queued."""

import itertools
import threading
from typing import NamedTuple

from cupy_backends.cuda.api import runtime

from tests.emulator import limits

_ATTRIBUTES = {
    "MultiProcessorCount": limits.MULTIPROCESSORS,
    "WarpSize": limits.WARP_SIZE,
    "L2CacheSize": limits.L2_BYTES,
    "MaxThreadsPerBlock": limits.THREADS_PER_BLOCK,
    "MaxThreadsPerMultiProcessor": limits.THREADS_PER_MULTIPROCESSOR,
    "MaxBlocksPerMultiprocessor": limits.BLOCKS_PER_MULTIPROCESSOR,
    "MaxRegistersPerMultiprocessor": limits.REGISTERS_PER_MULTIPROCESSOR,
    "MaxSharedMemoryPerBlock": limits.SHARED_BYTES,
    "MaxSharedMemoryPerBlockOptin": limits.SHARED_BYTES_OPT_IN,
    "MaxSharedMemoryPerMultiprocessor": limits.SHARED_BYTES_OPT_IN,
    "UnifiedAddressing": 1,
    "CanMapHostMemory": 1,
    **{f"MaxGridDim{axis}": size for axis, size in zip("XYZ", limits.GRID_SHAPE, strict=True)},
    **{f"MaxBlockDim{axis}": size for axis, size in zip("XYZ", limits.BLOCK_SHAPE, strict=True)},
}
_BY_CODE = {getattr(runtime, f"cudaDevAttr{name}"): value for name, value in _ATTRIBUTES.items()}
_BY_CODE[75], _BY_CODE[76] = limits.COMPUTE_CAPABILITY  # CuPy exports no name for these

_handles = itertools.count(1000)  # CuPy gives the lowest ones a meaning
waits = []
visible_devices = 1
peers = set()
"""Pairs of a device and another whose memory its kernels may use."""

DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = range(3)
_NON_BLOCKING = 1  # cudaStreamNonBlocking


class Stream(NamedTuple):
    device: int
    handle: int
    blocking: bool

    def __str__(self):
        return f"stream {self.handle} of device {self.device}"


class _Current(threading.local):
    device = 0
    has_context = False
    """Whether the runtime has given this thread the context that the driver's calls need."""


current = _Current()
_streams = {}


def new_handle(*_):
    return next(_handles)


def _require_device(device):
    if not 0 <= device < visible_devices:
        raise runtime.CUDARuntimeError(101)  # cudaErrorInvalidDevice


def _set_device(device):
    _require_device(device)
    current.device, current.has_context = device, True


def _create_stream(flags=0, _priority=0):
    handle = new_handle()
    _streams[handle] = Stream(current.device, handle, not flags & _NON_BLOCKING)
    return handle


def stream_of(handle):
    """A handle that CuPy did not create is another framework's: non-blocking, as torch's are."""
    if handle in (DEFAULT_STREAM, _LEGACY_STREAM):
        return Stream(current.device, DEFAULT_STREAM, True)
    if handle == _PER_THREAD_STREAM:
        return Stream(current.device, threading.get_ident(), True)
    return _streams.setdefault(handle, Stream(current.device, handle, False))


def reaches(device, owner):
    """Whether a device's kernels may use the memory of `owner`, which is None for the host."""
    return owner in (None, device) or (device, owner) in peers


def _enable_peer_access(peer):
    peers.add((current.device, peer))


def _needs_watcher(*_):
    raise NotImplementedError("The emulator captures graphs only within watcher.watching().")


def _attribute(code, device):
    _require_device(device)
    return _BY_CODE.get(code, 0)


def _properties(device):
    _require_device(device)
    return {
        "name": limits.NAME.encode(),
        "major": limits.COMPUTE_CAPABILITY[0],
        "minor": limits.COMPUTE_CAPABILITY[1],
        "totalGlobalMem": limits.MEMORY_BYTES,
        "multiProcessorCount": limits.MULTIPROCESSORS,
        "warpSize": limits.WARP_SIZE,
    }


def _zero(*_, **__):
    return 0


def _version():
    return runtime._getCUDAMajorVersion() * 1000


RUNTIME_FUNCTIONS = {
    "driverGetVersion": _version,
    "runtimeGetVersion": _version,
    "getDeviceCount": lambda: limits.DEVICES,
    "getDevice": lambda: current.device,
    "setDevice": _set_device,
    "deviceCanAccessPeer": lambda device, peer: int(device != peer),
    "deviceEnablePeerAccess": _enable_peer_access,
    "_deviceEnsurePeerAccess": _enable_peer_access,
    "deviceGetAttribute": _attribute,
    "getDeviceProperties": _properties,
    "_ensure_context": lambda: _set_device(current.device),
    "deviceSynchronize": lambda: waits.append("device"),
    "streamCreate": _create_stream,
    "streamCreateWithFlags": _create_stream,
    "streamCreateWithPriority": _create_stream,
    "streamGetFlags": lambda handle: int(not stream_of(handle).blocking),
    "streamDestroy": _zero,
    "streamQuery": _zero,
    "streamIsCapturing": _zero,
    "streamWaitEvent": _zero,
    "streamSynchronize": lambda _: waits.append("stream"),
    "eventCreate": new_handle,
    "eventCreateWithFlags": new_handle,
    "eventDestroy": _zero,
    "eventRecord": _zero,
    "eventQuery": _zero,
    "eventSynchronize": lambda _: waits.append("event"),
    "streamBeginCapture": _needs_watcher,
    "streamEndCapture": _needs_watcher,
    "graphLaunch": _needs_watcher,
    "graphInstantiate": lambda graph: graph,
    "graphUpload": _zero,
    "graphDestroy": _zero,
    "graphExecDestroy": _zero,
}
