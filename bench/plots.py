"""The plots of the docs. Only rows that passed their check are drawn."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from . import tables
from .results import Row, grouped

ROLE_COLOURS = {"ours": "#0f62fe", "peer": "#6f6f6f", "bare": "#c6c6c6"}
ROLE_NAMES = {"ours": "granite_swa_kernels", "peer": "peer, with sinks", "bare": "peer's kernel alone, without sinks"}


def headline(rows: Sequence[Row], device: str, path: Path) -> bool:
    """Bars of throughput, each labelled with its time. Returns whether there was anything to draw."""
    rows = [row for row in rows if row["suite"] == "headline" and row["status"] == "ok"]

    def draw(axes: Any, group: list[Row]) -> None:
        group.sort(key=lambda row: -row["us"])
        for role, colour in ROLE_COLOURS.items():
            if places := [i for i, row in enumerate(group) if row["role"] == role]:
                bars = axes.barh(places, [group[i]["tflops"] for i in places], color=colour, label=ROLE_NAMES[role])
                axes.bar_label(bars, [tables.duration(group[i]["us"]) for i in places], padding=3, fontsize=8)
        axes.set_yticks(range(len(group)), [row["impl"] for row in group])
        axes.set(title=f"{tables.label(group[0])}, {tables.pass_name(group[0])}", xlabel="useful TFLOP/s")
        axes.margins(x=0.22)
        axes.locator_params(axis="x", nbins=5)

    return _panels(grouped(rows, ("model", "layout", "batch", "length", "window")), draw, device, path)


def lengths(rows: Sequence[Row], device: str, path: Path) -> bool:
    """Throughput against sequence length. Returns whether there was anything to draw."""
    rows = [row for row in rows if row["kind"] == "time" and row["status"] == "ok" and row["role"] != "bare"]
    rows = [row for row in rows if row["suite"] in ("headline", "lengths", "long") and row["layout"] == "dense"]
    curves = grouped(rows, ("model", "window", "pass", "impl"))
    rows = [row for curve in curves if len({row["length"] for row in curve}) > 1 for row in curve]
    names = list(dict.fromkeys(row["impl"] for row in rows if row["impl"] != "auto"))
    colours = {name: colormaps["tab10"](1 + i % 9) for i, name in enumerate(names)} | {"auto": ROLE_COLOURS["ours"]}

    def draw(axes: Any, group: list[Row]) -> None:
        for curve in grouped(group, ("impl",)):
            name, points = curve[0]["impl"], sorted((row["length"], row["tflops"]) for row in curve)
            style = {"linewidth": 2.5, "zorder": 3, "label": "ours (auto)"} if name == "auto" else {"label": name}
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, color=colours[name], **style)
        first, ticks = group[0], sorted({row["length"] for row in group})
        window = f"window {first['window']}" if first["window"] else "full"
        axes.set(title=f"{first['model']} {window}, {tables.pass_name(first)}", xlabel="length", xscale="log")
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set(ylabel="useful TFLOP/s", ylim=(0, 1.08 * max(row["tflops"] for row in group)))
        axes.minorticks_off()
        axes.grid(alpha=0.3)

    return _panels(grouped(rows, ("model", "window")), draw, device, path)


def _panels(lines: list[list[Row]], draw: Callable[[Any, list[Row]], None], device: str, path: Path) -> bool:
    """A line of panels for each group of rows, with a panel for each pass."""
    if not lines:
        return False
    grid = [grouped(line, ("pass",)) for line in lines]
    columns = max(map(len, grid))
    figure = Figure(figsize=(max(8, 4.6 * columns), 3.4 * len(grid) + 0.7), layout="constrained")
    legend: dict[str, Any] = {}
    for i, line in enumerate(grid):
        for j, group in enumerate(line):
            axes = figure.add_subplot(len(grid), columns, i * columns + j + 1)
            draw(axes, group)
            axes.spines[["top", "right"]].set_visible(False)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
    figure.suptitle(f"{device}, {lines[0][0]['run']['dtype']} (higher is better)")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)
    return True
