"""Finds, compiles and launches the sources in `kernels/`."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

OPTIONS = ("--std=c++17", "--fmad=false")
"""Only the fused multiply-adds that a source spells out: a value then maps to the same bits in
every kernel, and quantiles interpolate as they do on the CPU."""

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
def directory() -> Path:
    """Inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


@cache
def source(file: str) -> str:
    """A source with our own headers written in, since CuPy's cache does not see them change."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (directory() / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.M)

    return expand(file)


@cache
def template(name: str, *arguments: object) -> str:
    """The C++ name of a template's instance, from dtypes, booleans, integers and names."""

    def spell(argument: object) -> str:
        if isinstance(argument, np.dtype):
            return _C_TYPES[argument.name]
        return str(argument).lower() if isinstance(argument, bool) else str(argument)

    return f"{name}<{', '.join(map(spell, arguments))}>" if arguments else name


def struct(*fields: int | float) -> np.ndarray:
    """A struct of eight-byte fields, which CuPy passes by value."""
    return np.array([fields], _struct_dtype(*map(type, fields)))


@cache
def _struct_dtype(*types: type) -> np.dtype[np.void]:
    return np.dtype([("", "f8" if issubclass(kind, float) else "i8") for kind in types])


class Card(NamedTuple):
    processors: int
    shared_bytes: int


@cache
def card(device: int) -> Card:
    attributes = cupy.cuda.Device(device).attributes
    return Card(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"])


class Kernel:
    """One compiled kernel on one device, which must be current.

    CuPy does not check arguments, so each new list of their types is held to the signature.
    """

    def __init__(self, file: str, name: str, device: int) -> None:
        code = source(file)
        parameters = re.search(rf"__global__[^;{{]*?\b{name.split('<')[0]}\(([^{{]*)\)\s*{{", code)
        if parameters is None:
            raise LookupError(f"kernels/{file} has no kernel {name}.")
        self.name, self.card = name, card(device)
        self._accepted = [_accepted_types(parameter) for parameter in parameters[1].split(",")]
        self._checked: set[tuple[type, ...]] = set()

        headers = "".join(f"#include <{_HEADERS[half]}>\n" for half in _HEADERS if half in name)
        module = cupy.RawModule(code=headers + code, options=OPTIONS, name_expressions=[name])
        compiled = module.get_function(name)
        if "shared_bytes[]" in code:
            free = self.card.shared_bytes - compiled.shared_size_bytes
            compiled.max_dynamic_shared_size_bytes = free
        self._function = compiled.kernel

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """How many blocks the whole card runs at once."""
        occupancy = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return int(occupancy(self._function.ptr, threads, shared)) * self.card.processors

    def __call__(
        self, blocks: int, threads: int, *arguments: Any, shared: int = 0, stream: Any = None
    ) -> None:
        types = tuple(map(type, arguments))
        if types not in self._checked:
            if len(types) != len(self._accepted) or not all(map(issubclass, types, self._accepted)):
                raise TypeError(f"{self.name} does not take arguments of types {types}.")
            self._checked.add(types)
        self._function((blocks,), (threads,), arguments, shared, stream)

    def spread(self, threads: int, block: int, *arguments: Any) -> None:
        """Launch enough blocks for that many threads."""
        self(-(-threads // block), block, *arguments)


def _accepted_types(parameter: str) -> tuple[type, ...]:
    """Kernels take pointers, `i64` and structs, and nothing that CuPy would have to narrow."""
    if "*" in parameter:
        return (cupy.ndarray, int, type(None))
    return (int,) if parameter.split()[0] == "i64" else (np.ndarray,)


@cache
def kernel(device: int, file: str, name: str, *arguments: object) -> Kernel:
    return Kernel(file, template(name, *arguments), device)


@dataclass(frozen=True, slots=True)
class Launch:
    """A map's kernel with all but the addresses settled."""

    kernel: Kernel
    blocks: int
    threads: int
    arguments: tuple[Any, ...]
    shared: int = 0

    def __call__(self, x: int, out: int, stream: Any = None, report: int = 0) -> None:
        self.kernel(
            self.blocks, self.threads, x, out, report, *self.arguments,
            shared=self.shared, stream=stream,
        )  # fmt: skip
