"""The figures that a run's rows give, each beside its target where it has one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bench.data import Input
from bench.results import Row, Run
from bench.scalers import ONE_PASS, POWER, SELECTING


class Targets(NamedTuple):
    reads: float
    """A fit on the GPU, in reads of X."""
    copies: float
    """A transform on the GPU, in copies of X."""
    cpu_speedup: float
    """fit_transform against scikit-learn, on the headline input."""
    scratch: float = 0.01
    """The share of X that a fit may hold, beyond SCRATCH_BYTES."""


TARGETS = {
    "standard": Targets(1.25, 1.15, 6),
    "min-max": Targets(1.25, 1.15, 5),
    "max-abs": Targets(1.25, 1.15, 4),
    "normalizer": Targets(1.25, 1.25, 3.5),
    "log": Targets(1.25, 1.15, 1.5),
    "robust": Targets(4, 1.15, 15, scratch=0.25),
    "mad": Targets(8, 1.15, 20, scratch=0.25),
    "box-cox": Targets(10, 1.5, 150),
    "yeo-johnson": Targets(10, 1.5, 20),
    "quantile": Targets(20, 3, 2, scratch=0.5),
    "quantile-normal": Targets(20, 3, 10, scratch=0.5),
}
SCRATCH_BYTES = 64e6
POLARS_SPEEDUP = {"standard": 1 / 1.5, "min-max": 1 / 1.5, "robust": 1.0}
DASK_SPEEDUP = {"standard": 2.0, "min-max": 2.0, "robust": 1.0}
LATENCY_MICROSECONDS = {("gpuscale", "transform"): 30.0, ("layer", "enqueue"): 15.0}


class Table(NamedTuple):
    title: str
    unit: str
    is_speedup: bool = False


FIT = Table("fit", "reads of X")
TRANSFORM = Table("transform", "copies of X")
INVERSE = Table("inverse_transform", "copies of X")
MILLISECONDS = Table("Time", "ms")
BANDWIDTH = Table("Bandwidth", "GB/s")
PEERS = Table("Against the peers", "times faster", is_speedup=True)
OTHER_INPUTS = Table("Against the peers on other inputs", "times faster", is_speedup=True)
LAYER = Table("The torch layer against the formula in torch", "times faster", is_speedup=True)
LATENCY = Table("Small batches", "microseconds")
BATCHES = Table("fit_batches", "times the in-memory fit")
HOST = Table('Host arrays, device="cuda" against "cpu"', "times faster", is_speedup=True)
FIRST_CALL = Table("A process's first fit_transform", "seconds")
SCRATCH = Table("Scratch memory of a fit, at its worst", "share of the allowance")
GROWTH = Table("fit_transform as the input grows", "ns a value")
PEAK = Table("Peak memory of fit_transform", "times X")


@dataclass(frozen=True)
class Figure:
    table: Table
    line: str
    scaler: str
    value: float
    target: float | None = None
    is_extrapolated: bool = False
    is_headline: bool = False

    @property
    def gap(self) -> float:
        """How many times worse than the target; above 1 is a miss."""
        if self.target is None:
            return 0
        return self.target / self.value if self.table.is_speedup else self.value / self.target


class Measurement:
    """A row of gpuscale's, with the other contenders' rows for the same work."""

    def __init__(self, device: str, row: Row, rivals: dict[str, Row]) -> None:
        self.device, self.row, self.rivals = device, row, rivals
        self.source = Input(**row["input"])
        self.scaler, self.operation = row["scaler"], row["operation"]
        self.seconds = row["seconds"]

    def figures(self) -> Iterator[Figure]:
        suite = self.row["suite"]
        if suite in ("grid", "variants") and self.device == "cuda":
            return self._against_floor()
        special = {
            "latency": self._latency,
            "batches": self._batches,
            "host": self._host,
            "first-call": self._first_call,
            "layer": self._layer,
            "growth": self._growth,
            "peers": self._headline,
            "headline": self._headline,
        }
        return special.get(suite, self._other_inputs)()

    def scratch(self) -> Iterator[Figure]:
        if self.operation == "fit" and "peak_bytes" in self.row:
            allowed = SCRATCH_BYTES + TARGETS[self.scaler].scratch * self.source.nbytes
            held = self.row["peak_bytes"] - self.row["kept_bytes"]
            yield self._figure(SCRATCH, f"{self.source.memory} arrays", held / allowed, 1)

    @property
    def _floor(self) -> Any:
        return self.row["copy_seconds"] * self.row["bytes_moved"] / (2 * self.source.nbytes)

    def _figure(self, table: Table, line: str, value: float, target: float | None = None) -> Figure:
        return Figure(table, line, self.scaler, value, target)

    def _speedup(self, table: Table, line: str, rival: str, target: float | None) -> Figure:
        row = self.rivals[rival]
        speedup = row["seconds"] / self.seconds
        return Figure(table, line, self.scaler, speedup, target, "measured_shape" in row)

    def _against_floor(self) -> Iterator[Figure]:
        source, targets = self.source, TARGETS[self.scaler]
        multiple = self.seconds / self._floor
        if self.operation == "inverse" and source.features == 32:
            yield self._figure(INVERSE, str(source), multiple)
        if self.operation in ("fit", "transform"):
            table, target = (
                (FIT, targets.reads) if self.operation == "fit" else (TRANSFORM, targets.copies)
            )
            if (source.dtype, source.kind) != ("float32", "smooth"):
                target *= 2
            covered = 3 <= source.features <= 4096 and source.layout != "strided"
            covered = covered and source.dtype != "uint8"
            figure = self._figure(table, str(source), multiple, target if covered else None)
            yield replace(figure, is_headline=covered and self.row["suite"] == "grid")

    def _headline(self) -> Iterator[Figure]:
        line = f"{self.source} {self.operation}"
        yield self._figure(MILLISECONDS, line, self.seconds * 1e3)
        yield self._figure(BANDWIDTH, line, self.row["gigabytes_per_second"])
        for rival in self.rivals:
            figure = self._speedup(PEERS, f"{line}, {rival}", rival, self._headline_target(rival))
            yield replace(figure, is_headline=figure.target is not None)

    def _headline_target(self, rival: str) -> float | None:
        if self.operation != "fit_transform":
            return None
        if self.device == "cpu":
            return TARGETS[self.scaler].cpu_speedup
        target = 10 if self.scaler in SELECTING + POWER else 2
        # Nothing can pass the floor, so there it is enough not to be behind.
        return target if self.rivals[rival]["seconds"] / target >= self._floor else 1

    def _other_inputs(self) -> Iterator[Figure]:
        for rival in self.rivals:
            line = f"{self.source} {self.operation}, {rival}"
            yield self._speedup(OTHER_INPUTS, line, rival, self._other_target(rival))

    def _other_target(self, rival: str) -> float | None:
        if rival != "scikit-learn":
            return {"Polars": POLARS_SPEEDUP, "dask-ml": DASK_SPEEDUP}[rival][self.scaler]
        is_large = self.source.nbytes > 1e6
        if self.scaler == "log":  # Its peer checks nothing.
            return 1 if is_large else None
        return 2 if is_large else 3 if self.source.shape[0] == 1 else 1

    def _layer(self) -> Iterator[Figure]:
        on_gpu, copies = self.device == "cuda", self.seconds / self._floor
        if on_gpu:
            yield self._figure(TRANSFORM, f"{self.source} layer", copies)
        for rival in self.rivals:
            # Near the floor, it is enough not to be behind.
            target = 2 if on_gpu and rival == "torch" and copies > 1.15 else 1
            yield self._speedup(LAYER, f"{self.source}, {rival}", rival, target)

    def _latency(self) -> Iterator[Figure]:
        for name, row in {self.row["contender"]: self.row, **self.rivals}.items():
            line = f"{self.source} {self.operation}, {name}"
            target = LATENCY_MICROSECONDS.get((name, self.operation))
            yield self._figure(LATENCY, line, row["seconds"] * 1e6, target)

    def _batches(self) -> Iterator[Figure]:
        target = 1.3 if self.scaler in ONE_PASS else None
        for name, row in self.rivals.items():
            ratio = row["seconds"] / self.seconds
            yield self._figure(BATCHES, f"{self.source}, {name}", ratio, target)

    def _host(self) -> Iterator[Figure]:
        line = f"{self.source.nbytes / 1e6:.3g} MB {self.operation}"
        for row in self.rivals.values():
            yield self._figure(HOST, line, self.seconds / row["seconds"])

    def _first_call(self) -> Iterator[Figure]:
        target = 2 if self.operation == "cold" else None
        yield self._figure(FIRST_CALL, f"{self.operation} kernel cache", self.seconds, target)

    def _growth(self) -> Iterator[Figure]:
        yield self._figure(GROWTH, str(self.source), self.seconds * 1e9 / self.source.size)
        yield self._figure(PEAK, str(self.source), self.row["peak_bytes"] / self.source.nbytes)


def figures_of(run: Run) -> list[Figure]:
    same_work: dict[tuple[str, ...], dict[str, Row]] = defaultdict(dict)
    for row in run["rows"]:
        if "failure" not in row:
            work = (row["suite"], str(row["input"]), row["scaler"], row["operation"])
            same_work[work][row["contender"]] = row

    measurements = [
        Measurement(run["device"], rows.pop(name), rows)
        for rows in same_work.values()
        for name in ("gpuscale", "layer")
        if name in rows
    ]
    scratch = [figure for measurement in measurements for figure in measurement.scratch()]
    worst_scratch = {(f.line, f.scaler): f for f in sorted(scratch, key=lambda f: f.value)}
    figures = [figure for measurement in measurements for figure in measurement.figures()]
    return [*figures, *worst_scratch.values()]


def misses(figures: list[Figure]) -> list[Figure]:
    """The missed targets, worst first."""
    return sorted((figure for figure in figures if figure.gap > 1), key=lambda f: -f.gap)
