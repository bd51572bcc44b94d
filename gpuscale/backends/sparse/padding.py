"""Lines of a compressed matrix as padded dense arrays, which dense code can then work on."""

from typing import Any

from gpuscale.typing import Array


def similar_lines(xp: Any, lengths: Array, entries: int, overhead: int = 0) -> list[Array]:
    """Every non-empty line once, in batches whose lengths differ by less than a factor of two.

    A batch holds about `entries`, if each line counts `overhead` more than its length.
    """
    batches, longest, shorter = [], int(lengths.max()), 0
    while shorter < longest:
        width = min(2 * shorter + 1, longest)
        lines = xp.flatnonzero((lengths > shorter) & (lengths <= width))
        step = max(1, entries // (width + overhead))
        batches += [lines[start : start + step] for start in range(0, len(lines), step)]
        shorter = width
    return batches


class Padding:
    """Lays some lines side by side as (lines, width), each filled up to the longest."""

    def __init__(self, xp: Any, indptr: Array, lines: Array) -> None:
        starts = indptr[lines][:, None]
        lengths = indptr[lines + 1][:, None] - starts
        offsets = xp.arange(int(lengths.max()))
        self.xp, self.lines = xp, lines
        self.stored = offsets < lengths
        self.positions = (starts + offsets) * self.stored

    def gather(self, values: Array, fill: float) -> Array:
        return self.xp.where(self.stored, values.take(self.positions), values.dtype.type(fill))

    def scatter(self, padded: Array, values: Array) -> None:
        values[self.positions[self.stored]] = padded[self.stored]
