"""Stand in for NVRTC, and check the arguments of raw kernels, which CuPy and CUDA do not."""

from typing import NamedTuple

import cupy
import numpy as np
from cupy._core import core
from cupy.cuda import function

from tests.emulator import driver
from tests.emulator.card import new_handle


class Source(NamedTuple):
    code: str
    options: tuple
    name_expressions: tuple | None


sources = []

_KINDS = {"p": "a pointer", "f": "a float", "i": "an integer", "s": "a struct"}


def _describe(argument):
    """The kind and size of what CuPy passes."""
    if argument is None or isinstance(argument, cupy.ndarray | cupy.cuda.MemoryPointer):
        return "p", 8
    value = np.asarray(argument)
    return (
        "i" if value.dtype.kind in "iub" else "f" if value.dtype.kind == "f" else "s"
    ), value.nbytes


def _check_arguments(kernel, arguments):
    if len(arguments) != len(kernel.parameters):
        raise TypeError(
            f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}"
        )
    for position, (kind, size) in enumerate(kernel.parameters):
        given_kind, given_size = _describe(arguments[position])
        # An address may be given as an integer, and a struct such as __half as any value.
        suits = kind in (given_kind, "s") or (kind, given_kind) == ("p", "i")
        if not suits or size != given_size:
            raise TypeError(
                f"argument {position} of {kernel.name} is {_KINDS[kind]} of {size} bytes, "
                f"not {_KINDS[given_kind]} of {given_size}"
            )


class _Function(function.Function):
    def __call__(self, grid, block, args, *more, **options):
        kernel = driver.kernels[self.ptr]
        if not kernel.name.startswith("cupy_"):  # CuPy's own pass arrays as structs.
            _check_arguments(kernel, args)
        super().__call__(grid, block, args, *more, **options)


class _Module(function.Module):
    def get_function(self, name):
        return _Function(self, name)


def compile_module(source, options=(), *, name_expressions=None, **settings):
    """Nothing is built until a kernel is asked for."""
    if settings.get("use_bundled_headers"):  # CuPy 14.3 leaves its folders to this function
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    sources.append(Source(source, options, name_expressions))
    module = _Module()
    module.ptr = new_handle()
    module._set_mapping({name: name for name in name_expressions or ()})
    driver.modules[module.ptr] = source, options
    return module
