"""The plot of the docs: our speed over the fastest peer's, across lengths and across windows."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import tables
from .results import Row, fastest, grouped

COLOURS = {"inference": "#007d79", "forward": "#82b1ff", "both": "#0043ce"}
Panel = tuple[str, list[Row], Callable[[Row], str]]  # a title, rows in order, and each row's place on the x axis


def ratios(rows: Sequence[Row], device: str, path: Path) -> bool:
    """Returns whether there was anything to draw."""
    rows = [row for row in rows if (row["kind"], row["model"], row["layout"]) == ("time", "2b", "dense")]
    panels = _panels([row for row in rows if row["impl"] == "auto" and "vs_any" in row and row["pass"] in COLOURS])
    if not panels:
        return False
    peers = sorted({peer["impl"] for group in grouped(rows) if (peer := fastest(group, "peer", "bare"))})
    widths = [len({place(row) for row in group}) for _, group, place in panels]
    figure = Figure(figsize=(max(8, sum(widths)), 4), layout="constrained")
    line = figure.subplots(1, len(panels), sharey=True, width_ratios=widths, squeeze=False)[0]
    legend: dict[str, Any] = {}
    for axes, panel in zip(line, panels, strict=True):
        legend |= _draw(axes, *panel)
    line[0].set_ylabel("fastest peer's time over ours")
    figure.suptitle(f"{device}, against {', '.join(peers)}: above 1x, ours is faster")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=90)
    return True


def _panels(rows: list[Row]) -> list[Panel]:
    """One for each window that ran at several shapes, and one for each shape that ran at more than two windows."""
    rows.sort(key=lambda row: (row["window"] or math.inf, row["length"], row["batch"]))
    panels: list[Panel] = []
    for group in grouped(rows, ("window",)):
        if len(set(map(_shape, group))) > 1:
            panels.append((f"window {_window(group[0])}" if group[0]["window"] else "full", group, _shape))
    for group in grouped(rows, ("batch", "length")):
        if len(set(map(_window, group))) > 2:
            panels.append((f"windows at {_shape(group[0])}", group, _window))
    return panels


def _draw(axes: Any, title: str, rows: list[Row], place: Callable[[Row], str]) -> dict[str, Any]:
    """Bars that start at 1, so that a loss points down. Returns the legend's entries."""
    places, passes, legend = list(dict.fromkeys(map(place, rows))), grouped(rows, ("pass",)), {}
    width = 0.8 / len(passes)
    for i, group in enumerate(passes):
        x = [places.index(place(row)) - 0.4 + (i + 0.5) * width for row in group]
        bars = axes.bar(x, [row["vs_any"] - 1 for row in group], width, bottom=1, color=COLOURS[group[0]["pass"]])
        axes.bar_label(bars, [f"{row['vs_any']:.2f}" for row in group], padding=2, fontsize=8)
        legend[tables.pass_name(group[0])] = bars
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(places)), places, fontsize=9)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(title=title, ymargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    return legend


def _shape(row: Row) -> str:
    return f"{row['batch']} x {row['length']:,}"


def _window(row: Row) -> str:
    return f"{row['window']:,}" if row["window"] else "full"
