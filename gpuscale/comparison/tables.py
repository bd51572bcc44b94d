"""A comparison as text and as HTML."""

import html
import textwrap
from collections.abc import Sequence

from gpuscale.comparison.outcome import Outcome

MEASURES = ("skew", "largest", "outliers", "commonest")
MEASURE_WIDTH = 11
REASON_WIDTH = 60


def label(name: object) -> str:
    """A name on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def _cells(outcome: Outcome) -> tuple[str, ...]:
    return (
        f"{outcome.skew:z.2f}",
        f"{outcome.largest:.4g}",
        f"{outcome.outliers:.1%}",
        f"{outcome.commonest:.1%}",
    )


def as_text(groups: Sequence[Sequence[Outcome]]) -> str:
    """`groups` has the outcomes of one column each."""
    width = max(len(label(outcome.scaler)) for outcome in groups[0]) + 2

    def line(name: str, cells: Sequence[str]) -> str:
        return f"  {name:{width}}" + "".join(f"{cell:>{MEASURE_WIDTH}}" for cell in cells)

    def row(outcome: Outcome) -> str:
        if outcome.reason is None:
            return line(label(outcome.scaler), _cells(outcome))
        reason = textwrap.wrap(label(outcome.reason), REASON_WIDTH, break_on_hyphens=False)
        return line(label(outcome.scaler), ()) + f"\n{line('', ())}".join(reason)

    return "\n\n".join(
        "\n".join([f"column {label(group[0].column)}", line("scaler", MEASURES), *map(row, group)])
        for group in groups
    )


def as_html(groups: Sequence[Sequence[Outcome]]) -> str:
    def text(tag: str, content: object, span: str = "") -> str:
        # The classes keep notebooks from reading "$...$" as mathematics.
        return (
            f'<{tag}{span} class="tex2jax_ignore mathjax_ignore" '
            f'style="text-align:left;vertical-align:top">{html.escape(label(content))}</{tag}>'
        )

    header = (
        text("th", "column") + text("th", "scaler") + "".join(f"<th>{m}</th>" for m in MEASURES)
    )
    rows = []
    for group in groups:
        for outcome in group:
            cells = [text("td", outcome.scaler)]
            if outcome is group[0]:
                cells.insert(0, text("th", outcome.column, f' rowspan="{len(group)}"'))
            if outcome.reason is None:
                cells += [f'<td style="text-align:right">{cell}</td>' for cell in _cells(outcome)]
            else:
                cells.append(text("td", outcome.reason, f' colspan="{len(MEASURES)}"'))
            rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
