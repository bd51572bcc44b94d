"""Where work runs. The choice is made before the work, and nothing is retried elsewhere."""

import math
import multiprocessing
import os
import re
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuscale.backends.base import Backend
from gpuscale.maps import Log, Map, Power, Quantile
from gpuscale.typing import Array

INSTALL_HINT = "pip install 'gpuscale[cuda12]', or 'gpuscale[cuda13]' with a CUDA 13 driver"
MIB = 2**20


class Work(Enum):
    """How hard a job is per byte, which decides whether a trip to the GPU pays."""

    LIGHT = "min-max, max-abs, standard and unit norm; affine transforms"
    LOGARITHM = "log and power transforms"
    SELECTION = "robust and MAD fits"
    HEAVY = "power and quantile fits; quantile transforms"


class Threshold(NamedTuple):
    """Bytes of host data from which "auto" uses a GPU, before and after CUDA has started."""

    cold: float
    warm: float


# Cautious estimates. `python -m bench --suite host` measures where a GPU starts to pay.
HOST_THRESHOLDS = {
    Work.LIGHT: Threshold(cold=math.inf, warm=math.inf),
    Work.LOGARITHM: Threshold(cold=4096 * MIB, warm=256 * MIB),
    Work.SELECTION: Threshold(cold=2048 * MIB, warm=64 * MIB),
    Work.HEAVY: Threshold(cold=1024 * MIB, warm=32 * MIB),
}
MAP_WORK: dict[type[Map], Work] = {
    Log: Work.LOGARITHM,
    Power: Work.LOGARITHM,
    Quantile: Work.HEAVY,
}

_problems: dict[int | None, str | None] = {}
"""Why each GPU tried so far is unusable, or None where it works. The key None is "any GPU"."""
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    _problems.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def in_worker() -> bool:
    """Whether this is a forked or pooled process, where "auto" leaves CUDA unstarted."""
    return _forked or multiprocessing.parent_process() is not None


@cache
def backend_for(gpu: int | None) -> Backend:
    if gpu is None:
        from gpuscale.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from gpuscale.backends.cuda.backend import CudaBackend

    return CudaBackend()


def _find_problem(gpu: int | None) -> str | None:
    # A broken installation raises anything from OSError to CuPy's own types.
    stage = f"CuPy cannot be imported ({INSTALL_HINT})"
    try:
        import cupy

        stage = "the CUDA driver finds no usable GPU"
        if _forked:
            stage += " (CUDA does not survive a fork: start workers with 'spawn')"
        count = cupy.cuda.runtime.getDeviceCount()
        if (gpu or 0) >= count:
            return f"there is no GPU {gpu or 0}: the driver reports {count}"
        stage = f"NVRTC cannot compile a kernel ({INSTALL_HINT})"
        with cupy.cuda.Device(gpu):
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe").compile()
    except Exception as error:
        return f"{stage}: {type(error).__name__}: {error}"
    return None


def cuda_problem(gpu: int | None = None) -> str | None:
    """Why a GPU (by default the current one) cannot be used, or None. This starts CUDA."""
    if gpu not in _problems:
        _problems[gpu] = _find_problem(gpu)
    return _problems[gpu]


@cache
def parse_device(device: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", device)
    if match is None:
        raise ValueError(
            f"The 'device' parameter must be 'auto', 'cpu', 'cuda' or 'cuda:N'. Got {device!r}."
        )
    return device.partition(":")[0], None if match[1] is None else int(match[1])


def home_of(array: Array) -> int | None:
    """The GPU that holds an array, or None for the host."""
    return None if isinstance(array, np.ndarray) else int(array.device.id)


def namespace(array: Array) -> Any:
    """NumPy or CuPy, whichever the array belongs to."""
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


def beside(array: Array) -> AbstractContextManager[Any]:
    """Makes the array's GPU current: CuPy allocates and launches on the current one."""
    return nullcontext() if isinstance(array, np.ndarray) else array.device


def work_of(map: Map) -> Work:
    return MAP_WORK.get(type(map), Work.LIGHT)


def choose(device: str, home: int | None, nbytes: int, work: Work) -> int | None:
    """The GPU for data that lives at `home`, or None for the CPU."""
    kind, gpu = parse_device(device)
    if kind == "cpu":
        return None
    if gpu is None:
        gpu = home
    if kind == "auto" and home is None:
        cold, warm = HOST_THRESHOLDS[work]
        if nbytes < warm or in_worker() or (nbytes < cold and None not in _problems.values()):
            return None
    if problem := cuda_problem(gpu):
        if kind == "auto":
            return None
        raise RuntimeError(f"device={device!r} cannot be used: {problem}")
    if gpu is None:
        import cupy

        return int(cupy.cuda.runtime.getDevice())
    return gpu


def move(array: Array, gpu: int | None) -> Array:
    """The array on the given GPU or on the host; itself if it is there already."""
    home = home_of(array)
    if home == gpu:
        return array
    if gpu is None:
        return array.get(order="A")
    import cupy

    with cupy.cuda.Device(gpu):
        return cupy.asarray(array) if home is None else array.copy(order="A")
