"""Runs a block where dispatch says, wherever the block lives."""

from collections.abc import Callable

from gpuscale.backends.arrays import beside, copy_into, home_of, move, namespace
from gpuscale.backends.base import Flags
from gpuscale.backends.dispatch import backend_for, choose
from gpuscale.costs import Cost
from gpuscale.maps import Map
from gpuscale.sources.base import Part, Source
from gpuscale.sources.memory import MemorySource
from gpuscale.typing import Array


def source_of(block: Array, weights: Array | None, device: str, cost: Cost) -> Source:
    """`weights` live where the block does."""
    home = home_of(block)
    gpu = choose(device, home, block.nbytes, cost)
    if home is None and gpu is not None:
        from gpuscale.sources.staged import staged_source

        return staged_source(block, weights, gpu)
    if weights is not None:
        weights = move(weights, gpu)
    return MemorySource(Part(backend_for(gpu), move(block, gpu), weights))


def apply_map(
    map: Map,
    block: Array,
    out: Array,
    device: str,
    check: bool,
    reread: Callable[[], Array] | None = None,
) -> Flags:
    """Write the mapped block to `out`, which lives beside it, or is the block itself.

    A block is checked before it is overwritten, unless `reread` can give its values again.
    """
    home = home_of(block)
    gpu = choose(device, home, block.nbytes, map.cost)
    if check and out is block and reread is None:
        _raise_for_bad_input(map, block, device)
    if gpu == home:
        flags = backend_for(gpu).apply(map, block, out, check)
    elif home is None and gpu is not None:
        from gpuscale.sources.staged import apply_staged

        flags = apply_staged(map, block, out, gpu, check)
    else:
        flags = _apply_away(map, move(block, gpu), out, check)
    if flags and Flags.BAD_INPUT in flags:
        _raise_for_bad_input(map, block if reread is None else reread(), device)
    return flags


def _raise_for_bad_input(map: Map, block: Array, device: str) -> None:
    source_of(block, None, device, Cost.LIGHT).check(map)


def _apply_away(map: Map, block: Array, out: Array, check: bool) -> Flags:
    """For CUDA data that was moved to the CPU or to another GPU: map it there and copy back."""
    with beside(block):
        result = namespace(block).empty(out.shape, out.dtype)
    flags = backend_for(home_of(block)).apply(map, block, result, check)
    copy_into(out, result)
    return flags
