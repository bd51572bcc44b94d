"""Compile the kernels for any card with none present. To list registers and spills:

python -m tests.cuda.nvrtc sm_90 [part of a kernel's name]
"""

import io
import json
import re
import sys
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from tests import scripts

_USAGE = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)
_RECORD_SOURCES = """
import json
from tests.cuda import every_kernel
from tests.emulator import fake_device
every_kernel.run()
print(json.dumps(fake_device.sources))
"""


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


@cache
def programs():
    """The name expressions that `every_kernel` launches, by code and options."""
    names = defaultdict(list)
    sources = scripts.output_of("-c", _RECORD_SOURCES, CUDA_VISIBLE_DEVICES="")
    for code, options, expressions in json.loads(sources):
        names[code, tuple(options)] += expressions or []
    return names


def _compile(architecture, code, options, names, log=None):
    """The machine code and the mangled names, when compiled as CuPy does."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import compiler

    headers = [f"-I{find_nvidia_header_directory(part)}" for part in ("cudart", "nvcc")]
    cupys = ("-ftz=true", "--device-as-default-execution-space", f"-arch={architecture}", *headers)
    program = compiler._NVRTCProgram(code, name_expressions=names, method="cubin")
    return program.compile((*options, *cupys, "--ptxas-options=-v"), log)


def machine_code(architecture, code, options=(), names=()):
    return _compile(architecture, code, options, names)[0]


def compile_for(architecture, code, options=(), names=()):
    """What each kernel uses, by name expression or else by name."""
    log = io.StringIO()
    _, mangled = _compile(architecture, code, options, names, log)
    readable = {symbol: name for name, symbol in (mangled or {}).items()}
    return {
        readable.get(symbol, symbol): Usage(int(registers), int(spilled))
        for symbol, spilled, registers in _USAGE.findall(log.getvalue())
    }


def usage(architecture, part=""):
    """Pairs of name and `Usage`, for the kernels with that part in their name."""
    for (code, options), names in programs().items():
        chosen = [name for name in names if part in name]
        if chosen or not part:
            yield from compile_for(architecture, code, options, chosen).items()


if __name__ == "__main__":
    for name, (registers, spilled) in usage(*sys.argv[1:]):
        print(f"{registers:4} registers {spilled:5} bytes spilled  {name}")
