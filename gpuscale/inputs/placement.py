"""Runs a block where dispatch says, wherever the block lives."""

from gpuscale.backends.arrays import beside, copy_into, home_of, move, namespace
from gpuscale.backends.base import Flags
from gpuscale.backends.dispatch import backend_for, choose
from gpuscale.costs import Cost
from gpuscale.maps import Map
from gpuscale.maps.by_group import ByGroup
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
    if isinstance(map, ByGroup):
        return _apply_by_group(map, move(block, gpu), out, check)
    if gpu == home:
        return backend_for(gpu).apply(map, block, out, check)
    if home is None and gpu is not None:
        from gpuscale.sources.staged import apply_staged

        return apply_staged(map, block, out, gpu, check)
    return _apply_away(map, move(block, gpu), out, check)


def screen_map(map: Map, block: Array, device: str) -> Flags:
    """`Backend.screen`. Host data stays on the host, since a read costs less than a copy."""
    home = home_of(block)
    gpu = None if home is None else choose(device, home, block.nbytes, map.cost)
    return backend_for(gpu).screen(map, move(block, gpu))


def _apply_away(map: Map, block: Array, out: Array, check: bool) -> Flags:
    """For CUDA data that was moved to the CPU or to another GPU: map it there and copy back."""
    with beside(block):
        result = namespace(block).empty(out.shape, out.dtype)
    flags = backend_for(home_of(block)).apply(map, block, result, check)
    copy_into(out, result)
    return flags


def _apply_by_group(map: ByGroup, block: Array, out: Array, check: bool) -> Flags:
    gpu = home_of(block)
    with beside(block):
        result = out if home_of(out) == gpu else namespace(block).empty_like(block, out.dtype)
        groups = move(map.groups, gpu).reshape(len(block), 1, -1)
    mapper = backend_for(gpu).prepare(map.map, block.dtype, out.dtype, gpu)
    flags = mapper(block, result, check, groups)
    if result is not out:
        with beside(out):
            out[...] = move(result, home_of(out))
    return flags
