"""The runtime's view of one device, its streams and its events. All work ends as it is queued."""

import itertools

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


def new_handle(*_):
    return next(_handles)


def _require_device(device):
    if device != 0:
        raise runtime.CUDARuntimeError(101)  # cudaErrorInvalidDevice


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
    "getDeviceCount": lambda: 1,
    "getDevice": _zero,
    "setDevice": _require_device,
    "deviceGetAttribute": _attribute,
    "getDeviceProperties": _properties,
    "_ensure_context": _zero,
    "deviceSynchronize": lambda: waits.append("device"),
    "streamCreate": new_handle,
    "streamCreateWithFlags": new_handle,
    "streamCreateWithPriority": new_handle,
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
}
