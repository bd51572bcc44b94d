"""A report of what will run, and why."""

import math
import platform

import numpy as np
import scipy
import sklearn

from gpuscale.backends.dispatch import HOST_THRESHOLDS, MIB, Threshold, cuda_problem, in_worker


def _cuda_lines() -> list[str]:
    import cupy

    runtime = cupy.cuda.runtime
    driver = runtime.driverGetVersion()
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    release = f"{driver // 1000}.{driver % 1000 // 10}"
    lines = [f"CuPy {cupy.__version__}, CUDA driver {release}, NVRTC {nvrtc}"]
    for gpu in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(gpu)
        lines.append(
            f"cuda:{gpu}: {card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB"
        )
    return lines


def _host_rule(threshold: Threshold) -> str:
    if math.isinf(threshold.warm):
        return "cpu, since the copies would take longer than the work"
    running = f"cuda from {threshold.warm / MIB:g} MiB once CUDA has started"
    return (
        running
        if math.isinf(threshold.cold)
        else f"{running}, else from {threshold.cold / MIB:g} MiB"
    )


def show_config() -> None:
    """Print the versions and GPUs found, and where `device="auto"` will run and why.

    This starts CUDA, where there is one, to see that it works.

    Examples
    --------
    >>> import gpuscale
    >>> gpuscale.show_config()  # doctest: +ELLIPSIS
    Python 3...
    """
    lines = [
        f"Python {platform.python_version()}, NumPy {np.__version__}, SciPy {scipy.__version__}, "
        f"scikit-learn {sklearn.__version__}"
    ]
    if problem := cuda_problem():
        lines += [f"CUDA is unavailable: {problem}", 'device="auto" runs everything on the cpu.']
    else:
        lines += [*_cuda_lines(), 'device="auto" runs CUDA data on its own GPU (cuda).']
        if in_worker():
            lines.append("Host data runs on the cpu, since this is a worker process.")
        else:
            lines.append("Host data runs on the cpu, unless a trip to the GPU pays:")
            lines += [
                f"  {cost.value}: {_host_rule(rule)}" for cost, rule in HOST_THRESHOLDS.items()
            ]
    print("\n".join(lines))
