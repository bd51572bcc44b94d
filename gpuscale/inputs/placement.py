"""Runs a block where dispatch says, wherever the block lives."""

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


def apply_map(map: Map, block: Array, out: Array, device: str, check: bool) -> Flags:
    """Write the mapped block to `out`, which lives beside it, or is the block itself."""
    home = home_of(block)
    gpu = choose(device, home, block.nbytes, map.cost)
    map, groups = map.apart()
    if groups is None and gpu == home:
        return backend_for(gpu).apply(map, block, out, check)
    if groups is None and home is None and gpu is not None:
        from gpuscale.sources.staged import apply_staged

        return apply_staged(map, block, out, gpu, check)
    block = move(block, gpu)
    with beside(block):
        result = out if gpu == home else namespace(block).empty(out.shape, out.dtype)
        groups = None if groups is None else move(groups, gpu).reshape(len(block), 1, -1)
    flags = backend_for(gpu).prepare(map, block.dtype, out.dtype, gpu)(block, result, check, groups)
    if gpu != home:
        copy_into(out, result)
    return flags


def screen_map(map: Map, block: Array, device: str) -> Flags:
    """`Backend.screen`. Host data stays on the host, since a read costs less than a copy."""
    home = home_of(block)
    gpu = None if home is None else choose(device, home, block.nbytes, map.cost)
    return backend_for(gpu).screen(map, move(block, gpu))
