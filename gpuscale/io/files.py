"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from sklearn.utils.validation import check_is_fitted

from gpuscale.backends.dispatch import cuda_problem, parse_device
from gpuscale.errors import warn
from gpuscale.io import text
from gpuscale.io.document import describe, rebuild
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.stored import Stored


def save(scaler: Transformer, path: str | os.PathLike[str]) -> None:
    check_is_fitted(scaler)
    try:
        document = describe(scaler)
        rebuild(document)  # What would not load is not written.
        text.write(document, Path(path))
    except ValueError as error:
        raise ValueError(f"Cannot save {os.fspath(path)!r}: {error}") from None


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Transformer:
    """Read a scaler that `save` wrote. The file is checked in full, and no code in it is run.

    Parameters
    ----------
    path : str or path
        A file of at most 256 MiB.
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        Replaces the saved `device`. By default that is kept, unless it names a GPU that this
        machine cannot use: then it becomes "auto", with a warning.

    Returns
    -------
    The fitted scaler.

    Raises
    ------
    ValueError
        If the file is truncated, foreign, inconsistent, from a newer format or too large.

    Examples
    --------
    >>> import tempfile
    >>> from gpuscale import MinMaxScaler, load
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     MinMaxScaler().fit([2, 6]).save(f"{folder}/scaler.json")
    ...     load(f"{folder}/scaler.json").transform([3])
    array([0.25])
    """
    try:
        scaler = rebuild(text.read(Path(path)))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}") from None
    _choose_device(scaler, device)
    return scaler


def _choose_device(scaler: Any, device: str | None) -> None:
    """For a scaler and for those inside it."""
    for value in vars(scaler).values():
        if isinstance(value, Stored):
            _choose_device(value, device)
    if "device" not in vars(scaler):
        return
    kind, gpu = parse_device(scaler.device if device is None else device)
    if device is None and kind == "cuda" and (problem := cuda_problem(gpu)):
        warn(f"The saved device={scaler.device!r} is replaced by 'auto': {problem}")
        device = "auto"
    if device is not None:
        scaler.device = device
