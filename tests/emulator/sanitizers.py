"""Settings for `tests.scripts.python` under which a sanitizer watches the emulated kernels."""

import subprocess


def _libraries(*names):
    found = (subprocess.check_output(["g++", f"-print-file-name={n}"], text=True) for n in names)
    return " ".join(path.strip() for path in found)


def address():
    """Finds accesses out of bounds, and misaligned ones."""
    return {
        "EMU_FLAGS": "-O1 -g1 -fsanitize=address,alignment -fno-sanitize-recover=all",
        # ASan must find the C++ library at start-up, to follow its exceptions.
        "LD_PRELOAD": _libraries("libasan.so", "libstdc++.so"),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }


def thread():
    """Finds races between the threads of a block."""
    return {
        "EMU_FLAGS": "-O1 -g1 -fsanitize=thread",
        "LD_PRELOAD": _libraries("libtsan.so"),
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",  # TSan would report on threads that it did not instrument
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
