"""JSON files of bounded size, written atomically."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuscale.scalers.stored import NON_FINITE

MAX_BYTES = 256 * 2**20


def _too_large() -> ValueError:
    return ValueError(f"it is larger than the limit of {MAX_BYTES / 2**20:g} MiB")


def _pieces(value: Any, indent: str = "") -> Iterator[str]:
    """JSON with one line for each key and for each row of a table. Floats keep every bit."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield f'{"," if place else "{"}\n{inner}"{key}": '
            yield from _pieces(item, inner)
        yield f"\n{indent}}}"
    elif isinstance(value, np.ndarray) and value.ndim == 2:
        for place, row in enumerate(value):
            yield f"{',' if place else '['}\n{inner}"
            yield from _pieces(row)
        yield f"\n{indent}]"
    elif isinstance(value, np.ndarray):
        numbers = value.tolist()
        if not np.isfinite(value).all():
            numbers = [NON_FINITE.get(repr(number), number) for number in numbers]
        yield json.dumps(numbers)
    else:
        yield json.dumps(value, allow_nan=False)


def write(document: dict[str, Any], path: Path) -> None:
    """Readers see the old file or the whole new one, even if this fails or the power does."""
    path = path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError("it is a device or a pipe, which the rename would replace")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            for piece in _pieces(document):
                file.write(piece.encode("ascii"))
                if file.tell() >= MAX_BYTES:
                    raise _too_large()
            file.write(b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("it gives the same key twice")
    return members


def read(path: Path) -> Any:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise _too_large()
        content = file.read(size)
    try:
        return json.loads(content, object_pairs_hook=_object)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"it is empty, truncated or not a gpuscale file, as it is not valid JSON ({error})"
        ) from None
