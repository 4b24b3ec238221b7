"""The results as text and as a chart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tilewise._charts import ACCENT, GREY, new_figure
from tilewise.bench.results import OURS, Results, Row, Table


def _number(x: float | None, form: str, suffix: str = "") -> str:
    return "-" if x is None else f"{x:{form}}{suffix}"


def _rate(x: float | None, unit: str) -> str:
    if x is None:
        return "-"
    return f"{x / 1e12:.3g} T{unit}/s" if x >= 1e12 else f"{x / 1e9:.3g} G{unit}/s"


def _columns(lines: Iterable[list[str]]) -> str:
    cells = list(lines)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip() for first, *rest in cells
    )


def _cells(table: Table, row: Row) -> list[str]:
    ours = row.entries.get(OURS)
    time = "-" if ours is None else f"{ours.seconds * 1e3:.4g} ms ±{ours.spread:.0%}"
    facts = [
        _rate(row.rate, table.unit),
        _number(row.share_of_peak, ".0%"),
        _number(ours.budget_used if ours else None, ".2f"),
    ]
    return [row.shape, time, *facts, *(_number(row.ratio(peer), ".2f", "x") for peer in (*table.peers, None))]


def table_text(table: Table) -> str:
    peers = (*table.peers, None)
    header = [table.title, "time", "rate", "of peak", "budget", *(f"vs {peer or 'fastest'}" for peer in peers)]
    means = ["geometric mean", "", "", "", "", *(_number(table.ratio(peer), ".2f", "x") for peer in peers)]
    left_out = Counter(reason for row in table.rows for reason in row.left_out.items())
    notes = [f"left out of {count} of the shapes: {name} ({why})" for (name, why), count in left_out.items()]
    return "\n".join([_columns([header, *(_cells(table, row) for row in table.rows), means]), *notes, ""])


def summary_text(results: Results) -> str:
    lines = [["suite", "ratio", "lowest", "target", "against"]]
    for table in results.tables:
        figures = table.ratio(), min(table.ratios(), default=None), table.target
        lines.append([table.title, *(_number(x, ".2f", "x") for x in figures), ", ".join(table.peers) or "no peer ran"])
    text = [_columns(lines)] if results.tables else []
    if results.tiny_call_seconds is not None:
        text.append(f"a tiny NumPy call: {results.tiny_call_seconds * 1e6:.1f} microseconds")
    text += [f"skipped {suite}: {why}" for suite, why in results.skipped.items()]
    versions = (f"{name} {version}" for name, version in results.machine["versions"].items())
    return "\n".join([*text, "; ".join(filter(None, (results.machine["gpu"], results.machine["cpu"], *versions)))])


def chart(results: Results) -> Any:
    """Every shape's ratio to its fastest peer as a dot, with each suite's geometric mean and target."""
    tables = [table for table in results.tables if table.ratios()]
    figure = new_figure(8, 1.3 + 0.36 * len(tables))
    axes = figure.subplots()
    for y, table in enumerate(tables):
        ratios, first = table.ratios(), y == 0
        heights = [y + 0.1 * (i % 5 - 2) for i in range(len(ratios))]
        axes.scatter(ratios, heights, s=12, color=GREY, linewidths=0, label="one shape" if first else None)
        axes.scatter(table.ratio(), y, s=46, color=ACCENT, marker="D", label="geometric mean" if first else None)
        axes.scatter(table.target, y, s=240, color="black", marker="|", label="target" if first else None)
    axes.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(tables)), [f"{table.title}  ({table.ratio():.2f}x)" for table in tables])
    axes.set(xlabel="speed over the fastest peer of each shape", ylim=(len(tables) - 0.5, -0.5))
    on_gpu = any(table.suite.startswith("cuda") for table in tables)
    axes.set_title(results.machine["gpu" if on_gpu else "cpu"])
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
