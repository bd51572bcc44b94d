"""Import this before CuPy to get the real GPU where there is one, and else the emulator.

`CUDA_VISIBLE_DEVICES=` forces the emulator.
"""

import importlib
import importlib.util


def _has_real_gpu():
    from cupy_backends.cuda.api import runtime

    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False


HAS_CUPY = importlib.util.find_spec("cupy") is not None
REAL = HAS_CUPY and _has_real_gpu()
EMULATED = HAS_CUPY and not REAL

if EMULATED:
    importlib.import_module("tests.emulator.fake_device")
