"""The CPU through every interface other than a NumPy array, small and large."""

from collections.abc import Iterator

from bench.cases import Case, table
from bench.data import Input
from bench.figures import Figure, Measurement, Table, speedups
from bench.scalers import ONE_OF_EACH_COST, ONE_PASS
from bench.suite import Suite
from bench.suites.cpu_arrays import ONCE, PAIR, usual_target

BATCHES = Table("fit_batches", "times the in-memory fit")
BATCHES_TARGETS = dict.fromkeys(ONE_PASS, 1.3) | {"robust": 3, "mad": 3, "quantile": 4}
AGAINST_DASK_ML = {"standard": 2.0, "min-max": 2.0, "robust": 1.0}


def frames(nbytes: float, _full: bool) -> Iterator[Case]:
    for container in ("pandas", "polars", "arrow"):
        traits = {"layout": "column", "container": container}
        yield Case(Input((256, 12), **traits), ("transform",), PAIR, ONE_OF_EACH_COST)
        yield Case(table(nbytes / 8, 50, **traits), ONCE, PAIR, ONE_OF_EACH_COST)


def sparse(nbytes: float, _full: bool) -> Iterator[Case]:
    for container in ("csr", "unsorted-csr", "csc"):
        traits = {"kind": "sparse", "container": container}
        for source in (Input((200, 1000), **traits), table(nbytes / 2, 1000, **traits)):
            yield Case(source, ONCE, PAIR, ("max-abs", "normalizer"))


def _tensors(nbytes: float) -> list[Input]:
    return [Input((256, 64), container="tensor"), table(nbytes / 16, 32, container="tensor")]


def tensors(nbytes: float, _full: bool) -> Iterator[Case]:
    return (Case(x, ONCE, ("gpuscale", "torch"), ONE_OF_EACH_COST) for x in _tensors(nbytes))


def layer(nbytes: float, _full: bool) -> Iterator[Case]:
    return (Case(x, ("transform",), ("layer", "torch module")) for x in _tensors(nbytes))


def batches(nbytes: float, _full: bool) -> Iterator[Case]:
    contenders = ("gpuscale", "1 MB batches", "16 MB batches")
    yield Case(table(nbytes, 32), ("fit",), contenders, tuple(BATCHES_TARGETS))


def batches_figures(ours: Measurement) -> Iterator[Figure]:
    for name, row in ours.rivals.items():
        target = None if name == "1 MB batches" else BATCHES_TARGETS.get(ours.scaler)
        yield ours.figure(BATCHES, f"{ours.source}, {name}", row["seconds"] / ours.seconds, target)


def dask(nbytes: float, _full: bool) -> Iterator[Case]:
    for size in (nbytes / 100, nbytes):
        source = table(size, 32, container="dask")
        yield Case(source, ("fit",), ("gpuscale", "dask-ml"), tuple(AGAINST_DASK_ML))


def _dask_target(ours: Measurement, _peer: str) -> float | None:
    return AGAINST_DASK_ML[ours.scaler] if ours.source.nbytes > 1e7 else None


SUITES = [
    Suite("batches", "cpu", batches, batches_figures),
    Suite("frames", "cpu", frames, speedups("pandas, Polars and Arrow", usual_target)),
    Suite("sparse", "cpu", sparse, speedups("Sparse matrices", usual_target)),
    Suite("tensors", "cpu", tensors, speedups("Tensors, against the formula in torch")),
    Suite("layer", "cpu", layer, speedups("The layer, against a torch module", lambda *_: 1)),
    Suite("dask", "cpu", dask, speedups("Dask arrays", _dask_target)),
]
