"""NumPy arrays on the CPU: the headline input against every peer, then other shapes and values."""

from collections.abc import Iterator

from bench.cases import FEATURES, Case, grid, table, variants
from bench.data import Input
from bench.figures import MILLISECONDS, PEERS, Figure, Measurement, Table, speedups
from bench.scalers import BOUNDED, MAIN, ONE_OF_EACH_COST, ONE_PASS, POWER, QUANTILE, is_available
from bench.suite import FIRST, LAST, Suite
from bench.vectors import AVX512

PAIR, ONCE = ("gpuscale", "scikit-learn"), ("fit_transform",)

AGAINST_SCIKIT_LEARN = {
    "standard": 6,
    "min-max": 5,
    "max-abs": 4,
    "normalizer": 3.5,
    "robust": 15,
    "mad": 20,
    "box-cox": 150,
    "yeo-johnson": 20,
    "quantile": 2,
    "quantile-normal": 10,
}
AGAINST_POLARS = {"standard": 1 / 1.5, "min-max": 1 / 1.5, "robust": 1.0}
POWER_AGAINST_COMPILED = {"transform": 1.0, "inverse": 1 / 1.5}

POWER_FIT = Table("A power fit", "compiled transforms")
GROWTH = Table("fit_transform as the input grows", "ns a value")
PEAK = Table("Peak memory of fit_transform", "times X")


def headline(nbytes: float, _full: bool) -> Iterator[Case]:
    source, after_a_fit = table(nbytes, 32), ("fit_transform", "transform", "inverse")
    yield Case(source, ("fit", *after_a_fit))
    yield Case(source, after_a_fit, ("torch",), QUANTILE)
    yield Case(source, after_a_fit, ("scikit-learn", "np.log1p", "Polars", "torch.compile", "JAX"))


def _headline_target(ours: Measurement, peer: str) -> float | None:
    if (peer, ours.operation) == ("np.log1p", "transform"):
        # NumPy has a vectorised log1p only with AVX-512.
        return 1 / 1.25 if ours.vectors == AVX512 else 3
    if peer == "torch.compile" and ours.scaler in POWER:
        return POWER_AGAINST_COMPILED.get(ours.operation)
    by_peer = {"scikit-learn": AGAINST_SCIKIT_LEARN, "Polars": AGAINST_POLARS}
    return by_peer.get(peer, {}).get(ours.scaler) if ours.operation == "fit_transform" else None


def headline_figures(ours: Measurement) -> Iterator[Figure]:
    yield ours.figure(MILLISECONDS, f"{ours.source} {ours.operation}", ours.seconds * 1e3)
    for peer in ours.rivals:
        is_headline = (peer, ours.operation) == ("scikit-learn", "fit_transform")
        yield ours.speedup(PEERS, peer, _headline_target(ours, peer), is_headline=is_headline)
    compiled = ours.others("transform").get("torch.compile")
    if compiled and ours.operation == "fit" and ours.scaler in POWER:
        yield ours.figure(POWER_FIT, str(ours.source), ours.seconds / compiled["seconds"], 3)


def bounded(nbytes: float, _full: bool) -> Iterator[Case]:
    scalers = tuple(filter(is_available, BOUNDED))
    yield Case(table(nbytes / 4, 32), ("fit_transform", "transform"), PAIR, scalers)


def shapes(nbytes: float, full: bool) -> Iterator[Case]:
    widths = FEATURES if full else (1, 3, 127, 1000, 20_000)
    yield from (Case(source, ONCE, PAIR) for source in grid(nbytes / 8, widths, "host"))
    # With so few rows, the work on each feature's statistics outweighs that on the values.
    yield Case(table(nbytes / 16, 100_000), ONCE, PAIR, ONE_PASS)


def other_values(nbytes: float, full: bool) -> Iterator[Case]:
    scalers = MAIN if full else ONE_OF_EACH_COST
    return (Case(source, ONCE, PAIR, scalers) for source in variants(nbytes / 8, "host", full))


def small(_nbytes: float, _full: bool) -> Iterator[Case]:
    yield Case(Input((1, 32)), ("transform",), PAIR)
    yield from (Case(Input(shape), ONCE, PAIR) for shape in ((150, 4), (5000, 32)))


def usual_target(ours: Measurement, peer: str) -> float | None:
    if peer != "scikit-learn" or ours.scaler in ("log", "asinh"):  # Bare NumPy checks nothing.
        return None
    return 2 if ours.source.nbytes > 1e6 else 3 if ours.source.shape[0] == 1 else 1


def growth(nbytes: float, _full: bool) -> Iterator[Case]:
    rows = table(nbytes, 32).shape[0] // 10
    for shape in ((rows, 32), (rows * 10, 32), (rows, 320)):
        yield Case(Input(shape), ONCE, scalers=ONE_OF_EACH_COST)


def growth_figures(ours: Measurement) -> Iterator[Figure]:
    yield ours.figure(GROWTH, str(ours.source), ours.seconds * 1e9 / ours.source.size)
    yield ours.figure(PEAK, str(ours.source), ours.row["peak_bytes"] / ours.source.nbytes)


SUITES = [
    Suite("headline", "cpu", headline, headline_figures, FIRST),
    Suite("bounded", "cpu", bounded, speedups("Bounded output and asinh", usual_target)),
    Suite("small", "cpu", small, speedups("Small arrays", usual_target)),
    Suite("grid", "cpu", shapes, speedups("Other widths and layouts", usual_target), LAST),
    Suite("variants", "cpu", other_values, speedups("float64, ties, NaN", usual_target), LAST),
    Suite("growth", "cpu", growth, growth_figures, LAST),
]
