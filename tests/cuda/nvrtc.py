"""Compile for any card with none present, as CuPy would for a launch."""

import io
import re
from typing import NamedTuple

_USAGE = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


class Usage(NamedTuple):
    spilled_bytes: int
    registers: int


def compile_for(architecture, code, options, names):
    """What each kernel uses, by name expression or else by name."""
    from cupy.cuda import compiler

    options = (
        *options,
        *("-ftz=true", "--device-as-default-execution-space"),
        *(f"-arch={architecture}", "--ptxas-options=-v"),
    )
    log = io.StringIO()
    program = compiler._NVRTCProgram(code, name_expressions=names, method="cubin")
    _, mangled = program.compile(options, log)
    readable = {symbol: name for name, symbol in (mangled or {}).items()}
    return {
        readable.get(symbol, symbol): Usage(int(spilled), int(registers))
        for symbol, spilled, registers in _USAGE.findall(log.getvalue())
    }
