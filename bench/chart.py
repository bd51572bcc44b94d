"""The performance page's chart: a panel of bars for each headline table, with the targets."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from matplotlib import figure as drawing
from matplotlib import rc_context
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from bench.figures import FIT, PEERS, TRANSFORM, Figure, Table
from bench.scalers import MAIN
from bench.summary import number

MET, MISSED = "#3b7dbf", "#e08a2e"


class Panel(NamedTuple):
    device: str
    table: Table
    title: str


PANELS = (
    Panel("cuda", FIT, "GPU fit, in reads of X\n(shorter is better)"),
    Panel("cuda", TRANSFORM, "GPU transform, in copies of X\n(shorter is better)"),
    Panel("cuda", PEERS, "GPU fit_transform, speedup over the\nfastest peer (longer is better)"),
    Panel("cpu", PEERS, "CPU fit_transform, speedup over\nscikit-learn (longer is better)"),
)


def _by_scaler(panel: Panel, figures: list[Figure]) -> dict[str, list[Figure]]:
    groups = defaultdict(list)
    for figure in figures:
        if figure.table == panel.table and figure.is_headline:
            groups[figure.scaler].append(figure)
    return groups


def _draw_panel(axes: Any, panel: Panel, groups: dict[str, list[Figure]]) -> None:
    """A bar is the median input, with a line to the worst; against peers it is the worst."""
    for place, scaler in enumerate(MAIN):
        if scaler not in groups:
            continue
        figures = sorted(groups[scaler], key=lambda figure: figure.value)
        worst = figures[0] if panel.table.is_speedup else figures[-1]
        value = worst.value if panel.table.is_speedup else median(f.value for f in figures)
        color = MISSED if any(figure.gap > 1 for figure in figures) else MET
        axes.barh(place, value - 1, left=1, height=0.6, color=color)
        axes.plot([value, worst.value], [place, place], color="0.35", linewidth=1)
        if worst.target:
            axes.plot(worst.target, place, "k|", markersize=13, markeredgewidth=2)
        label = "~" * worst.is_extrapolated + number(value)
        end = max(worst.value, worst.target or 1, 1)
        axes.annotate(label, (end, place), (6, 0), textcoords="offset points", va="center")
    axes.set(title=panel.title, xscale="log", ylim=(len(MAIN) - 0.4, -0.6))
    axes.set_yticks(range(len(MAIN)), list(MAIN))
    lowest, highest = axes.get_xlim()
    axes.set_xlim(min(lowest, 0.95), highest * (highest / lowest) ** 0.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="0.35", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(figures: dict[str, list[Figure]], path: Path) -> None:
    panels = {panel: _by_scaler(panel, figures.get(panel.device, [])) for panel in PANELS}
    panels = {panel: groups for panel, groups in panels.items() if groups}
    columns = min(2, len(panels)) or 1
    rows = -(-len(panels) // columns) or 1
    # With text kept as text and fixed ids, the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpuscale", "font.size": 9}):
        chart = drawing.Figure((max(7, 4.8 * columns), 3.6 * rows + 0.4), layout="constrained")
        for index, (panel, groups) in enumerate(panels.items(), start=1):
            _draw_panel(chart.add_subplot(rows, columns, index), panel, groups)
        key = [
            Patch(color=MET, label="target met"),
            Patch(color=MISSED, label="missed on some input"),
            Line2D([], [], color="k", marker="|", markeredgewidth=2, linestyle="", label="target"),
            Line2D([], [], color="0.35", linewidth=1, label="median to worst input"),
        ]
        chart.legend(handles=key, loc="outside lower center", ncols=4, frameon=False)
        chart.savefig(path, metadata={"Date": None})
