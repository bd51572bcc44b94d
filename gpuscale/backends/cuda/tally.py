"""One pass of selection over a part of a stream, by sorting pieces of it on the current device."""

from functools import reduce

import cupy

from gpuscale.backends.cpu.tally import PIECE_VALUES, pieces_of
from gpuscale.backends.sorted_columns import sorted_tally
from gpuscale.selection.tally import Query, Tally
from gpuscale.typing import Array


def tally(block: Array, query: Query) -> Tally:
    def of_piece(piece: tuple[slice, slice]) -> Tally:
        values = block[piece[0], query.columns, piece[1]].swapaxes(0, 1)
        ascending = values.astype(query.edges.dtype, order="C").reshape(len(values), -1)
        if query.center is not None:
            ascending = abs(ascending - cupy.asarray(query.center[:, None]))
        ascending.sort()
        return sorted_tally(ascending, query, slice(None))

    return reduce(Tally.merge, map(of_piece, pieces_of(block, query, PIECE_VALUES)))
