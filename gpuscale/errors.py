"""Errors about the values in a column, worded once for every backend."""


class BadColumnError(ValueError):
    """A column holds values that cannot be scaled.

    Backends know a column by its position. A scaler that knows its name calls `named`.
    """

    def __init__(self, column: int | str, problem: str, fix: str) -> None:
        super().__init__(column, problem, fix)
        self.column, self.problem, self.fix = column, problem, fix

    def __str__(self) -> str:
        return f"Input X contains {self.problem} in column {self.column!r}. {self.fix}"

    def named(self, name: int | str) -> "BadColumnError":
        return BadColumnError(name, self.problem, self.fix)


def infinity_in(column: int) -> BadColumnError:
    # Callers of scikit-learn match on the first half.
    problem = "infinity or a value too large for dtype: found infinity"
    return BadColumnError(column, problem, "Replace it with NaN or a finite value.")


def data_changed(how: str) -> ValueError:
    return ValueError(
        f"The data changed between the passes of this fit: {how}. Every pass must give the same "
        "rows, in any order. Turn off random augmentation, and drop_last if the rows are "
        "shuffled; a function must return a new iterator each time."
    )
