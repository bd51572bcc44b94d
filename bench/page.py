"""Write docs/performance.md, its chart and the README's tables from the runs in bench/results/."""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

from bench.data import Input
from bench.figures import FIT, MILLISECONDS, PEERS, TRANSFORM, Figure, misses
from bench.results import ROOT, Run, load
from bench.scalers import MAIN
from bench.suites import figures_of
from bench.suites.sweep import SWEEP
from bench.summary import number

LOSSES_SHOWN = 8
LEVEL = 1.05
"""Times within this factor of each other count as the same."""
README_PART = re.compile(r"(?<=<!-- speed -->\n).*(?=<!-- /speed -->)", re.DOTALL)

CLOSING = """\
## Method

Times are wall-clock medians through the public API, with the GPU waited for. Each result is first
checked against an independent float64 reference on sampled rows and columns. An input is row-major,
smooth float32 unless its name says otherwise. \\~ means that a slow peer ran on fewer columns or
rows, and its time was scaled up. The GPU targets are for an H100, and the CPU targets for two cores.
On a virtual machine, a call that mostly fills a new array can vary threefold with the cost of fresh
pages. So can a fit of few rows and very many columns, which on glibc runs faster with
`MALLOC_TRIM_THRESHOLD_=64000000 MALLOC_MMAP_THRESHOLD_=32000000`.

| peer | what runs |
|---|---|
| scikit-learn | its scaler with the same parameters; SciPy for the MAD; NumPy for log, asinh and the bounds |
| np.log1p | that function alone, and `np.expm1` for the inverse |
| Polars | expressions on its own frame |
| torch, torch.compile, JAX | the formulas, with a batched golden-section search for lambda and a sort for quantiles |
| torch module | torch's formula inside an `nn.Module`, with its statistics in buffers |
| dask-ml | its scalers, of which the robust one is not exact |
| CuPy | plain CuPy, written to take the steps that cuML takes; it is not cuML |
| Array API | scikit-learn on CuPy arrays |

NumPy, Polars, torch and JAX run bare formulas, which check no input. Compile time is left out.

`python -m bench.page` writes this page from these runs. Their files in
[bench/results](../bench/results) have the time, GB/s and error of every row, and
`python -m bench.summary FILE` prints one as tables.

{runs}

## Measuring your own machine

```sh
python -m bench                  # on the GPU if there is one; --device cpu otherwise
python -m bench --scaler robust --shape 32 --no-peers
make bench-cpu                   # this page's CPU figures, with AVX-512 on and off, in 8 minutes
make gpu-check                   # the tests and this page's GPU figures, in twice 9 minutes
```

`--help` lists the filters. The default GPU inputs are 4 GB and want an 80 GB card: pass
`--gigabytes` a twentieth of your card's memory. To publish a run, copy its file to bench/results
and run `python -m bench.page`.
"""  # noqa: E501


def in_words(speedup: float) -> str:
    if 1 / LEVEL < speedup < LEVEL:
        return "level"
    factor = max(speedup, 1 / speedup)
    return f"{factor:.{1 if factor < 10 else 0}f}x {'faster' if speedup > 1 else 'slower'}"


def _amount(figure: Figure, value: float) -> str:
    return in_words(value) if figure.table.is_speedup else f"{number(value)} {figure.table.unit}"


def _measured(figure: Figure) -> str:
    return r"\~" * figure.is_extrapolated + _amount(figure, figure.value)


def _markdown(heading: list[str], body: Iterable[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _worst(figures: Iterable[Figure]) -> Figure:
    return min(figures, key=lambda f: f.value if f.table.is_speedup else -f.value)


def _by_scaler(figures: list[Figure], wanted: Callable[[Figure], bool]) -> dict[str, list[Figure]]:
    groups = {name: [f for f in figures if f.scaler == name and wanted(f)] for name in MAIN}
    return {name: group for name, group in groups.items() if group}


def _against_peers(figures: list[Figure], operation: str, peer: str = "") -> dict[str, Figure]:
    """By scaler, the lowest speedup over one peer or over any, on any input and vector level."""

    def wanted(f: Figure) -> bool:
        return (f.table, f.operation) == (PEERS, operation) and peer in ("", f.peer)

    return {name: _worst(group) for name, group in _by_scaler(figures, wanted).items()}


def _with_peers(figures: dict[str, Figure]) -> dict[str, str]:
    return {name: f"{_measured(figure)} ({figure.peer})" for name, figure in figures.items()}


def _columns(columns: dict[str, dict[str, str]]) -> str:
    """A table with a line for each scaler, from each column's cells by scaler."""
    names = [name for name in MAIN if any(name in cells for cells in columns.values())]
    body = ([name, *(cells.get(name, "") for cells in columns.values())] for name in names)
    return _markdown(["scaler", *columns], body)


def _standing(figures: dict[str, Figure], against: str) -> str:
    """A sentence on where gpuscale is ahead, level and behind."""
    ahead = [f.value for f in figures.values() if f.value >= LEVEL]
    level = [name for name, f in figures.items() if in_words(f.value) == "level"]
    behind = [name for name, f in figures.items() if f.value <= 1 / LEVEL]
    parts = []
    if ahead:
        span = " to ".join(dict.fromkeys(in_words(f(ahead)).split()[0] for f in (min, max)))
        parts += [f"{span} faster for {len(ahead)} of {len(figures)} scalers"]
    parts += [f"level for {', '.join(level)}"] * bool(level)
    parts += [f"slower for {', '.join(behind)}"] * bool(behind)
    return f"Against {against}, it is {'; '.join(parts)}.\n" if parts else ""


def _headline_input(runs: list[Run], suite: str) -> Input | None:
    rows = (row for run in reversed(runs) for row in run["rows"] if row["suite"] == suite)
    return next((Input(**row["input"]) for row in rows), None)


def _cpu_lead(runs: list[Run], figures: list[Figure]) -> list[str]:
    if not (source := _headline_input(runs, "headline")):
        return ["**The CPU's headline speed is unmeasured.**\n"]
    usual = _against_peers(figures, "fit_transform", "scikit-learn")
    fastest = _against_peers(figures, "fit_transform")
    times = _by_scaler(figures, lambda f: (f.table, f.operation) == (MILLISECONDS, "fit_transform"))
    levels = sorted({run["vectors"] for run in runs})
    vectors = f"the worse of a run with {' and one with '.join(levels)}"
    opening = (
        f"**On the CPU** ({runs[-1]['hardware']}), this is `fit_transform` of "
        f"{source.shape[0]:,} x {source.features} float32.\n"
        f"{_standing(usual, 'scikit-learn')}{_standing(fastest, 'the fastest peer')}"
        f"Each figure is {vectors if len(levels) > 1 else f'from a run with {levels[0]}'}.\n"
    )
    columns = {
        "time": {name: _measured(_worst(group)) for name, group in times.items()},
        "against scikit-learn": {name: _measured(figure) for name, figure in usual.items()},
        "against the fastest peer": _with_peers(fastest),
    }
    return [opening, _columns(columns)]


def _gpu_lead(runs: list[Run], figures: list[Figure]) -> list[str]:
    if not runs:
        return ["**GPU speed is unmeasured.**\n"]

    def spread(group: list[Figure]) -> str:
        values = [figure.value for figure in group]
        return f"{number(median(values))} (worst {number(max(values))}, target {group[0].target})"

    fastest = _against_peers(figures, "fit_transform")
    source = _headline_input(runs, "grid") or _headline_input(runs, "peers")
    opening = (
        f"**On the GPU** ({runs[-1]['hardware'].partition(';')[0]}, commit `{runs[-1]['commit']}`)"
        + (f", X is {source.nbytes / 1e9:.2g} GB of float32" if source else "")
        + ".\nA **copy** is a device-to-device memcpy of X, timed in the same run, and a "
        "**read** is half of one:\nabout the least that a transform and a fit can take. "
        "The table gives the median over widths and layouts.\n"
        + _standing(fastest, "the fastest peer's `fit_transform`")
    )
    columns = {}
    for table in (FIT, TRANSFORM):
        groups = _by_scaler([f for f in figures if f.table == table], lambda f: f.is_headline)
        columns[f"{table.title}, in {table.unit}"] = {n: spread(g) for n, g in groups.items()}
    return [opening, _columns(columns | {"against the fastest peer": _with_peers(fastest)})]


def _overview(figures: list[Figure]) -> str:
    tables = defaultdict(list)
    for figure in figures:
        if figure.table.is_speedup or figure.target is not None:
            tables[figure.table].append(figure)
    body = []
    for table, group in tables.items():
        judged = [figure.gap <= 1 for figure in group if figure.target is not None]
        typical = _amount(group[0], median(figure.value for figure in group))
        met = f"{sum(judged)} of {len(judged)}" if judged else ""
        body += [[table.title, str(len(group)), typical, _measured(_worst(group)), met]]
    return _markdown(["what", "cases", "median", "worst", "targets met"], body)


def _listing(heading: str, figures: list[Figure]) -> list[str]:
    if not figures:
        return [f"{heading}: none.\n"]
    body = [
        [
            figure.scaler,
            figure.line if figure.peer else f"{figure.table.title}: {figure.line}",
            _measured(figure),
            _amount(figure, figure.target) if figure.target else "",
        ]
        for figure in figures[:LOSSES_SHOWN]
    ]
    count = f"the {len(body)} worst of {len(figures)}" if len(figures) > len(body) else len(body)
    return [f"{heading} ({count}):\n", _markdown(["scaler", "case", "measured", "target"], body)]


def _details(name: str, figures: list[Figure]) -> list[str]:
    parts = [f"## More on the {name}\n"]
    fitted = {
        "`transform`": _with_peers(_against_peers(figures, "transform")),
        "`inverse_transform`": _with_peers(_against_peers(figures, "inverse")),
    }
    if any(fitted.values()):
        parts += ["Once fitted, on the same input, against the fastest peer:\n", _columns(fitted)]
    slower = sorted((f for f in figures if f.peer and f.value <= 1 / LEVEL), key=lambda f: f.value)
    parts += ["Everything that was measured:\n", _overview(figures)]
    parts += _listing("Slower than a peer", slower)
    return parts + _listing("Other missed targets", [f for f in misses(figures) if f not in slower])


def _latest_figures(runs: list[Run]) -> list[Figure]:
    """A later run's figure replaces an earlier one's. No ratio mixes two runs."""
    figures = (figure for run in runs for figure in figures_of(run) if figure.table != SWEEP)
    return list({(f.table, f.line, f.scaler): f for f in figures}.values())


def _provenance(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    failed = sum("failure" in row for row in run["rows"])
    return (
        f"- `python -m bench {run['arguments']}` on {run['hardware']}, {run['vectors']}, "
        f"{run['date'][:10]}: {len(run['rows'])} of {run['planned']} rows, {failed} failed. "
        f"Commit `{run['commit']}`, kernels `{run['kernels']}`; {versions}."
    )


def publish(runs: list[Run], root: Path) -> None:
    if any(run["toy"] or run["emulated"] for run in runs):
        raise ValueError("A toy or emulated run measures nothing, and is not published.")
    from bench import chart

    runs = sorted(runs, key=lambda run: run["date"])
    lead, details, figures = [], [], {}
    for device, name, write_lead in (("cuda", "GPU", _gpu_lead), ("cpu", "CPU", _cpu_lead)):
        own = [run for run in runs if run["device"] == device]
        figures[device] = _latest_figures(own)
        lead += write_lead(own, figures[device])
        details += _details(name, figures[device]) if own else []

    picture = "![Each scaler's speed beside its target](performance.svg)\n"
    closing = CLOSING.format(runs="\n".join(map(_provenance, runs)))
    page = "\n".join(["# Performance\n", *lead, picture, *details, closing])
    chart.draw(figures, root / "docs" / "performance.svg")
    (root / "docs" / "performance.md").write_text(page, encoding="utf-8")

    readme = (root / "README.md").read_text(encoding="utf-8")
    readme, count = README_PART.subn(lambda _: "\n".join([*lead, ""]), readme)
    if not count:
        raise ValueError("README.md lacks the lines <!-- speed --> and <!-- /speed -->.")
    (root / "README.md").write_text(readme, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.page", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results")
    parser.add_argument("--root", type=Path, default=ROOT, help="holds README.md and docs/")
    options = parser.parse_args()
    if not (paths := list(options.results.glob("*.json"))):
        parser.error(f"there is no run in {options.results}")
    publish([load(path) for path in paths], options.root)
