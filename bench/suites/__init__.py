"""What is measured. Every module here lists its suites in `SUITES`, and needs no registering.

`small_calls.py` is a short one to copy. The command line, the toy-sized tests, the summary and the
performance page all pick up a new suite.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module

from bench.contenders import OURS
from bench.figures import Figure, Measurement, Table
from bench.results import Row, Run
from bench.suite import Suite

SCRATCH = Table("Scratch memory of a fit, at its worst", "of the allowance")
SCRATCH_BYTES = 64e6
SCRATCH_SHARE = {"robust": 0.25, "mad": 0.25, "quantile": 0.5, "quantile-normal": 0.5}
"""Of X, that a fit may hold beyond SCRATCH_BYTES. The others may hold 1%."""


def suites_for(device: str) -> dict[str, Suite]:
    """By name, in the order that they run."""
    modules = [
        import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    suites = [suite for module in modules for suite in module.SUITES if suite.device == device]
    return {suite.name: suite for suite in sorted(suites, key=lambda suite: suite.turn)}


def _measurements(run: Run) -> Iterator[Measurement]:
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in run["rows"]:
        if "failure" not in row:
            groups[row["suite"], str(row["input"]), row["scaler"]].append(row)
    vectors = run["vectors"] if run["device"] == "cpu" else None
    for rows in groups.values():
        yield from (Measurement(row, rows, vectors) for row in rows if row["contender"] in OURS)


def _scratch(ours: Measurement) -> Figure:
    allowed = SCRATCH_BYTES + SCRATCH_SHARE.get(ours.scaler, 0.01) * ours.source.nbytes
    held = ours.row["peak_bytes"] - ours.row["kept_bytes"]
    return ours.figure(SCRATCH, f"{ours.source.memory} arrays", held / allowed, 1)


def figures_of(run: Run) -> list[Figure]:
    suites, measurements = suites_for(run["device"]), list(_measurements(run))
    figures = [f for ours in measurements for f in suites[ours.row["suite"]].figures(ours)]
    scratch = [_scratch(m) for m in measurements if m.operation == "fit" and "peak_bytes" in m.row]
    worst_scratch = {(f.line, f.scaler): f for f in sorted(scratch, key=lambda f: f.value)}
    return [*figures, *worst_scratch.values()]
