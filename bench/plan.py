"""What is measured. Suites are in the order they run, so a time budget cuts the last first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from bench.contenders import CONTENDERS
from bench.data import DTYPES, KINDS, LAYOUTS, Input
from bench.scalers import ONE_PASS, SCALERS

FEATURES = (1, 3, 32, 127, 1000, 4096, 20_000)
FOUR_OPERATIONS = ("fit", "transform", "inverse", "fit_transform")
FIT_AND_TRANSFORM = ("fit", "transform")
VARIANTS: tuple[dict[str, str], ...] = (
    {"dtype": "float64"},
    {"layout": "strided"},
    {"kind": "tied"},
    {"kind": "sorted"},
    {"kind": "nan"},
)


@dataclass(frozen=True)
class Case:
    suite: str
    source: Input
    operations: tuple[str, ...]
    contenders: tuple[str, ...] = ("gpuscale",)
    scalers: tuple[str, ...] = tuple(SCALERS)
    limits_peers: bool = True

    def trials(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each contender and scaler that apply, with their operations."""
        for name, scaler in product(self.contenders, self.scalers):
            contender = CONTENDERS[name]
            operations = [
                operation
                for operation in self.operations
                if operation in contender.operations
                and (scaler, operation) != ("normalizer", "inverse")
            ]
            refused = (scaler, self.source.kind) == ("normalizer", "nan")
            if operations and scaler in contender.scalers and not refused:
                yield name, scaler, operations

    def reshaped(self, *shape: int) -> "Case":
        return replace(self, source=replace(self.source, shape=shape))

    def as_toy(self) -> "Case":
        rows, *rest = self.source.shape
        return self.reshaped(min(rows, 200), *(min(length, 3) for length in rest))


def _table(nbytes: float, features: int, **traits: Any) -> Input:
    row = Input((1, features), **traits)
    return replace(row, shape=(max(1, int(nbytes / row.nbytes)), features))


def _grid(nbytes: float, memory: str) -> Iterator[Input]:
    for features, layout in product(FEATURES, ("row", "column")):
        if features > 1 or layout == "row":
            yield _table(nbytes, features, layout=layout, memory=memory)


def _variants(nbytes: float, memory: str, full: bool) -> Iterator[Input]:
    if not full:
        yield from (_table(nbytes, 32, memory=memory, **traits) for traits in VARIANTS)
        return
    for features, layout, dtype, kind in product(FEATURES, LAYOUTS[:3], DTYPES[:2], KINDS[:4]):
        if layout == "strided" or (dtype, kind) != ("float32", "smooth"):
            yield _table(nbytes, features, layout=layout, dtype=dtype, kind=kind, memory=memory)


def gpu_cases(nbytes: float, full: bool) -> Iterator[Case]:
    def table(features: int, share: float = 1, **traits: str) -> Input:
        return _table(nbytes * share, features, memory="device", **traits)

    for source in _grid(nbytes, "device"):
        yield Case("grid", source, FOUR_OPERATIONS)

    images = max(1, int(nbytes / (3 * 224 * 224 * 4)))
    planar = Input((images, 3, 224, 224), "NCHW", memory="device")
    interleaved = Input((images, 224, 224, 3), "NHWC", memory="device")
    for source in (
        *_variants(nbytes, "device", full),
        table(32, dtype="float16"),
        planar,
        interleaved,
        replace(planar, dtype="uint8", container="tensor"),
        replace(interleaved, dtype="uint8"),
    ):
        yield Case("variants", source, FIT_AND_TRANSFORM)

    batch = Input((256, 64), memory="device")
    yield Case("latency", batch, FIT_AND_TRANSFORM)
    yield Case("latency", replace(batch, container="tensor"), ("enqueue",), ("layer", "torch"))

    in_batches = ("gpuscale", "16 MB batches", "256 MB batches")
    yield Case("batches", table(32, share=0.25), ("fit",), in_batches)

    one_of_each_cost = ("standard", "robust", "yeo-johnson", "quantile")
    for rows in (2**11, 2**14, 2**17, 2**20, 2**22):
        both = ("gpuscale", 'device="cuda"')
        yield Case("host", Input((rows, 32)), FIT_AND_TRANSFORM, both, one_of_each_cost)

    yield Case("first-call", Input((100_000, 32), memory="device"), ("cold", "warm"))

    peers = ("gpuscale", "CuPy", "Array API", "torch")
    yield Case("peers", table(32), ("fit_transform",), (*peers, "torch.compile"))
    yield Case("peers", table(1000, layout="column"), ("fit_transform",), peers)

    large = table(32, share=0.25, container="tensor")
    yield Case("layer", large, ("transform",), ("layer", "torch", "torch.compile"))
    yield Case("layer", replace(planar, container="tensor"), ("transform",), ("layer",))


def cpu_cases(nbytes: float, full: bool) -> Iterator[Case]:
    pair, once = ("gpuscale", "scikit-learn"), ("fit_transform",)
    headline = _table(nbytes, 32)
    yield Case("headline", headline, FOUR_OPERATIONS, pair)

    columnar = replace(headline, layout="column")
    yield Case(
        "polars", columnar, once, ("gpuscale", "Polars"), tuple(CONTENDERS["Polars"].scalers)
    )

    for source in _grid(nbytes / 8, "host"):
        yield Case("grid", source, once, pair)
    for source in _variants(nbytes / 8, "host", full):
        yield Case("variants", source, once, pair)

    yield Case("small", Input((1, 32)), ("transform",), pair)
    for shape in ((150, 4), (5000, 32)):
        yield Case("small", Input(shape), once, pair)

    for library in ("pandas", "polars"):
        frame = _table(nbytes / 8, 32, layout="column", container=library)
        yield Case("frames", frame, once, pair, (*ONE_PASS, "robust"))
    sparse = _table(nbytes, 1000, kind="sparse", container="csr")
    yield Case("sparse", sparse, once, pair, ("max-abs", "normalizer"))

    for tensor in (
        Input((256, 64), container="tensor"),
        _table(nbytes / 16, 32, container="tensor"),
    ):
        yield Case("layer", tensor, ("transform",), ("layer", "torch", "torch module"))
    in_batches = ("gpuscale", "16 MB batches")
    yield Case("batches", headline, ("fit",), in_batches, (*ONE_PASS, "robust", "mad", "quantile"))
    for dtype in ("float32", "float64"):
        chunked = _table(nbytes, 32, dtype=dtype, container="dask")
        yield Case(
            "dask", chunked, ("fit",), ("gpuscale", "dask-ml"), ("standard", "min-max", "robust")
        )

    rows = headline.shape[0]
    for shape in ((rows // 10, 32), (rows // 10 * 10, 32), (rows // 10, 320)):
        yield Case("growth", Input(shape), once)


PLANS = {"cuda": gpu_cases, "cpu": cpu_cases}
GIGABYTES = {"cuda": 4.0, "cpu": 0.128}
