"""Write docs/performance.md and its chart from the runs in bench/results/."""

import argparse
from collections import defaultdict
from pathlib import Path

from bench import chart
from bench.figures import HOST, Figure, figures_of, misses
from bench.results import ROOT, Run, load
from bench.summary import number, tabulate

LOSSES_SHOWN = 8
SECTIONS = {"cuda": "GPU", "cpu": "CPU"}

OPENING = """\
# Performance

`python -m bench.page` writes this page from the runs in [bench/results](../bench/results).

![Each scaler's speed beside its target](performance.svg)

Scaling is bound by memory. A **copy** is a device-to-device memcpy of X, timed in the same run,
and a **read** is half of one: about the least that a transform and a fit can take.
Times are wall-clock medians through the public API, with the GPU waited for. Each result is first
checked against an independent float64 reference on sampled rows and columns.

An input is row-major, smooth float32 unless its name says otherwise. In the tables, **bold**
misses its target, and ~ means that a slow peer ran on fewer columns or rows and its time was
scaled up. The GPU targets are for an H100, and the CPU targets for two cores.
"""

CLOSING = """\
## Peers

| name | what runs |
|---|---|
| scikit-learn | its scaler with the same parameters; SciPy for the MAD; `FunctionTransformer(np.log1p)` for log |
| Polars | expressions on its own frame |
| dask-ml | its scalers, of which the robust one is not exact |
| CuPy | plain CuPy, written to take the steps that cuML takes; it is not cuML |
| Array API | scikit-learn on CuPy arrays |
| torch, torch.compile | `var_mean`, `aminmax`, a column sort, a batched golden-section search; no input checks |
| torch module | torch's formula inside an `nn.Module` with its statistics in buffers, where "torch" is a bare function call |

## Measuring your own machine

```sh
python -m bench                  # on the GPU if there is one; --device cpu otherwise
python -m bench --scaler robust --shape 32 --no-peers
python -m bench --output bench/results/mine.json && python -m bench.page
```

`--help` lists the filters. The default GPU inputs are 4 GB and want an 80 GB card: pass
`--gigabytes` a twentieth of your card's memory. The JSON has the time, GB/s, peak memory and
error of every row.
"""  # noqa: E501


def _markdown(cells: list[list[str]]) -> str:
    heading, *body = [
        [f"**{cell[:-1]}**" if cell.endswith("!") else cell for cell in line] for line in cells
    ]
    lines = [heading, ["---"] * len(heading), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("~", r"\~") + "\n"


def _latest_figures(runs: list[Run]) -> list[Figure]:
    """A later run's figure replaces an earlier one's. No ratio mixes two runs."""
    figures = (figure for run in runs for figure in figures_of(run))
    return list({(f.table, f.line, f.scaler): f for f in figures}.values())


def _provenance(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    failed = sum("failure" in row for row in run["rows"])
    return (
        f"- `python -m bench {run['arguments']}` on {run['hardware']}, {run['date'][:10]}: "
        f"{len(run['rows'])} of {run['planned']} rows, {failed} failed. "
        f"Commit `{run['commit']}`, kernels `{run['kernels']}`; {versions}."
    )


def _scorecard(figures: list[Figure]) -> str:
    gaps = defaultdict(list)
    for figure in figures:
        if figure.target is not None:
            gaps[figure.table.title].append(figure.gap)
    lines = [
        [title, str(sum(gap <= 1 for gap in found)), str(sum(gap > 1 for gap in found))]
        for title, found in gaps.items()
    ]
    return _markdown([["targets", "met", "missed"], *lines])


def _listing(heading: str, figures: list[Figure]) -> list[str]:
    lines = [
        [
            figure.scaler,
            f"{figure.table.title}: {figure.line}",
            f"{number(figure.value)} {figure.table.unit}",
            f"{figure.target:.3g}" if figure.target else "none",
        ]
        for figure in figures[:LOSSES_SHOWN]
    ]
    count = f"{len(lines)} worst of {len(figures)}" if len(figures) > len(lines) else len(lines)
    table = _markdown([["scaler", "case", "measured", "target"], *lines])
    return [f"{heading} ({count}):\n", table] if figures else [f"{heading}: none.\n"]


def _section(name: str, runs: list[Run], figures: list[Figure]) -> list[str]:
    against_peers = (f for f in figures if f.table.is_speedup and f.table != HOST)
    slower = sorted((f for f in against_peers if f.value < 1), key=lambda figure: figure.value)
    parts = [f"## {name}\n", "\n".join(map(_provenance, runs)) + "\n", _scorecard(figures)]
    parts += [f"### Where we lose on the {name}\n"]
    parts += _listing("Slower than a peer", slower)
    parts += _listing("Other missed targets", [f for f in misses(figures) if f not in slower])
    parts += [f"### All {name} figures\n"]
    for table, cells in tabulate(figures).items():
        caption = f"<summary>{table.title} ({table.unit})</summary>"
        parts += [f"<details>{caption}\n", _markdown(cells), "</details>\n"]
    return parts


def publish(runs: list[Run], docs: Path) -> None:
    if any(run["toy"] or run["emulated"] for run in runs):
        raise ValueError("A toy or emulated run measures nothing, and is not published.")
    parts, figures = [OPENING], {}
    for device, name in SECTIONS.items():
        own = sorted((run for run in runs if run["device"] == device), key=lambda run: run["date"])
        figures[device] = _latest_figures(own)
        parts += _section(name, own, figures[device]) if own else [f"## {name}\n\nUnmeasured.\n"]
    chart.draw(figures, docs / "performance.svg")
    (docs / "performance.md").write_text("\n".join([*parts, CLOSING]), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.page", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    options = parser.parse_args()
    if not (paths := list(options.results.glob("*.json"))):
        parser.error(f"there is no run in {options.results}")
    publish([load(path) for path in paths], options.docs)
