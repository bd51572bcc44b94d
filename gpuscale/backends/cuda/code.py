"""The C++ that CuPy compiles: the text of the files in `kernels/`, and the names of templates."""

import re
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

OPTIONS = ("--std=c++17", "--fmad=false")
"""Only the fused multiply-adds that a source spells out: a value then maps to the same bits in
every kernel, and quantiles interpolate as they do on the CPU."""

Files: TypeAlias = str | tuple[str, ...]

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}


@cache
def _directory() -> Path:
    """Inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


@cache
def source(files: Files) -> str:
    """The files in order, with our headers written in: CuPy's cache would miss their changes."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (_directory() / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.M)

    return "".join(map(expand, [files] if isinstance(files, str) else files))


@cache
def template(name: str, *arguments: object) -> str:
    """The C++ name of a template's instance, from dtypes, booleans, integers and names."""

    def spell(argument: object) -> str:
        if isinstance(argument, np.dtype):
            return _C_TYPES[argument.name]
        return str(argument).lower() if isinstance(argument, bool) else str(argument)

    return f"{name}<{', '.join(map(spell, arguments))}>" if arguments else name


def program(files: Files, name: str) -> str:
    """The source of a kernel, after the headers of the half-precision types in its name."""
    headers = [f"#include <{header}>\n" for half, header in _HEADERS.items() if half in name]
    return "".join(headers) + source(files)
