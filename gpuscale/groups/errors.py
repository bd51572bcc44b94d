"""The error that names a group."""

from dataclasses import dataclass
from typing import Any

from gpuscale.errors import BadColumnError


@dataclass(eq=False)
class BadGroupError(BadColumnError):
    """A column holds values that cannot be scaled, in the rows of one group."""

    group: Any = None

    def __str__(self) -> str:
        place = f"column {self.column!r} of group {self.group!r}"
        return f"Input X contains {self.problem} in {place}. {self.fix} {self.detail}".rstrip()
