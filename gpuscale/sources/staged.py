"""Host blocks worked on by a GPU: uploaded once where they fit, streamed where they do not."""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

import cupy
import numpy as np

from gpuscale.backends.base import Flags
from gpuscale.backends.dispatch import backend_for
from gpuscale.maps import Map
from gpuscale.sources.base import Op, Part, S, Source
from gpuscale.sources.memory import MemorySource
from gpuscale.sources.pieces import Index, cut, row_count
from gpuscale.sources.staging import lane
from gpuscale.sources.streamed import StreamedSource, merged
from gpuscale.summaries import Extrema, Levels
from gpuscale.typing import Array, Floats

T = TypeVar("T")

CHUNK_BYTES = 32 << 20
SMALLEST_CHUNK_BYTES = 64 << 10


def staged_source(block: np.ndarray, weights: np.ndarray | None, device_id: int) -> Source:
    """The rows of a host block, for a fit on the given GPU."""
    streamed = ChunkedSource(block, weights, device_id)
    return streamed if _is_mapped(block) else UploadedSource(block, weights, device_id, streamed)


def apply_staged(
    map: Map, block: np.ndarray, out: np.ndarray, device_id: int, check: bool
) -> Flags:
    """`Backend.apply` from one host block to another, or to itself, on the given GPU."""
    backend, in_place, started = backend_for(device_id), np.may_share_memory(block, out), False

    def apply(chunks: list[Index]) -> Flags:
        nonlocal started
        if in_place and started:
            raise RuntimeError(
                f"GPU {device_id} ran out of memory partway through an in-place transform, "
                "and X is now partly transformed."
            )
        flags = Flags.NONE
        with lane(block, chunks) as up, lane(out, chunks) as down:
            # Being strict also runs the downloads to their end.
            for number, (x, z) in enumerate(zip(up.uploads(), down.downloads(), strict=True)):
                # Taking the third buffer is what writes the first chunk back.
                started = number >= 2
                flags |= backend.apply(map, x, z, check)
        return flags

    return _in_chunks(apply, block.shape, max(block.itemsize, out.itemsize), device_id)


class ChunkedSource(StreamedSource):
    """Every pass carries the block across the bus again."""

    def __init__(self, block: np.ndarray, weights: np.ndarray | None, device_id: int) -> None:
        super().__init__()
        self.block, self.weights, self.device_id = block, weights, device_id

    @property
    def backend_name(self) -> Literal["cpu", "cuda"]:
        return "cuda"

    def reduce(self, op: Op[S]) -> S:
        def one_pass(chunks: list[Index]) -> S:
            backend, total = backend_for(self.device_id), None
            arrays = [self.block] if self.weights is None else [self.block, self.weights]
            with ExitStack() as stack:
                uploads = [stack.enter_context(lane(array, chunks)).uploads() for array in arrays]
                for number, (block, *weights) in enumerate(zip(*uploads, strict=True)):
                    part = Part(backend, block, weights[0] if weights else None, (number,))
                    total = merged(total, op(part))
            assert total is not None
            return total

        return _in_chunks(one_pass, self.block.shape, self.block.itemsize, self.device_id)

    def _in_memory(self, block: np.ndarray) -> Source:
        # Streaming a sample that does not fit would only draw the same sample again.
        return UploadedSource(block, None, self.device_id, super()._in_memory(block))


class UploadedSource(Source):
    """A copy of the block on the device, given up for `otherwise` if memory runs out."""

    def __init__(
        self, block: np.ndarray, weights: np.ndarray | None, device_id: int, otherwise: Source
    ) -> None:
        self.block, self.weights, self.device_id = block, weights, device_id
        self._otherwise = otherwise
        self._whole: MemorySource | None = None
        self._fits = True

    @property
    def backend_name(self) -> Literal["cpu", "cuda"]:
        return "cuda"

    def reduce(self, op: Op[S]) -> S:
        return self._ask(lambda source: source.reduce(op))

    def quantiles(self, levels: Levels, center: Floats | None = None) -> Floats:
        return self._ask(lambda source: source.quantiles(levels, center))

    def rows(self) -> int:
        return row_count(self.block)

    def subsample(self, values: int, random: np.random.RandomState) -> Source:
        return self._ask(lambda source: source.subsample(values, random))

    def survey(self, rows: int) -> tuple[Extrema, Source]:
        return self._ask(lambda source: source.survey(rows))

    def _uploaded(self) -> MemorySource:
        backend = backend_for(self.device_id)
        return MemorySource(Part(backend, _upload(self.block), _upload(self.weights)))

    def _ask(self, question: Callable[[Source], T]) -> T:
        if self._fits:
            try:
                with cupy.cuda.Device(self.device_id):
                    self._whole = self._whole or self._uploaded()
                    return question(self._whole)
            except MemoryError:
                self._whole, self._fits = None, False
        return question(self._otherwise)


def _upload(block: np.ndarray | None) -> Array | None:
    if block is None:
        return None
    whole = cupy.empty(block.shape, block.dtype)
    chunks = list(cut(block.shape, CHUNK_BYTES // block.itemsize))
    with lane(block, chunks) as up:
        for index, chunk in zip(chunks, up.uploads(), strict=True):
            whole[index] = chunk
    return whole


def _in_chunks(
    work: Callable[[list[Index]], T], shape: tuple[int, ...], itemsize: int, device_id: int
) -> T:
    """Do `work` on the largest chunks for which the device has memory."""
    size = CHUNK_BYTES
    with cupy.cuda.Device(device_id):
        while True:
            try:
                return work(list(cut(shape, size // itemsize)))
            except MemoryError as error:  # CuPy's own, and Thrust's bad_alloc.
                size //= 4
                if size < SMALLEST_CHUNK_BYTES:
                    raise MemoryError(
                        f"GPU {device_id} has too little free memory even for small chunks of X. "
                        "Free some, or use device='cpu'."
                    ) from error


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
