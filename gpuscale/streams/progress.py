"""A progress bar for fits that turn out to be long."""

import operator
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

PATIENCE = 1.0
"""Seconds that a fit runs before its bar appears."""


class Progress:
    """One bar a pass, in a terminal or a notebook; nothing where stderr is a file or a pipe."""

    def __init__(self, title: str, show: bool) -> None:
        self._title, self._show = title, show
        self._passes = self._batches = 0
        self._due = time.monotonic() + PATIENCE

    @contextmanager
    def track(self, batches: Iterable[Any]) -> Iterator[Iterable[Any]]:
        if not self._show:
            yield batches
            return
        from tqdm.auto import tqdm

        def counted() -> Iterator[Any]:
            for batch in batches:
                yield batch
                bar.update()

        self._passes += 1
        with tqdm(
            desc=f"{self._title}, pass {self._passes}",
            total=self._batches or operator.length_hint(batches) or None,
            unit=" batches",
            delay=max(self._due - time.monotonic(), 0),
            leave=False,
            # tqdm knows a notebook only where ipywidgets is installed.
            disable=False if type(sys.stderr).__module__.startswith("ipykernel") else None,
        ) as bar:
            yield batches if bar.disable else counted()
            self._batches = bar.n
