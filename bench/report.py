"""Turns results into the terminal's tables and the docs' section."""

import re
from collections.abc import Sequence
from pathlib import Path

from . import tables
from .results import Row, grouped

BEGIN, END = "<!-- bench:begin -->", "<!-- bench:end -->"
_ON_PAGE = ("headline", "shapes", "batches", "stack", "training")
LEGEND = (
    '"vs any" is the time of the fastest peer, with or without sinks, over the row\'s time: above 1, the row is '
    'faster. "vs peer" counts only the peers that compute the sinks. "Of floor" is the least time that the measured '
    'ceilings allow, over the row\'s time. "From Python" is the time of calls back to back, the host included.'
)


def text(devices: dict[str, list[Row]]) -> str:
    """Every row, then the summaries, so that the end of a log holds what matters most."""
    parts = []
    for device, rows in devices.items():
        suites = grouped(rows, ("suite",))
        parts += [f"{tables.title(suite)}\n{tables.details(suite)}" for suite in suites]
        parts += [f"{device}\n{tables.provenance(rows)}\n{LEGEND}"]
        parts += [f"{tables.title(x)}\n{tables.summary(x)}" for x in suites if not x[0]["kind"].endswith("count")]
        parts += [tables.problems(rows)]
    return "\n\n".join(filter(None, parts))


def write_docs(devices: dict[str, list[Row]], page: Path) -> None:
    """Replaces what is between the page's markers, and saves the plots beside it."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} needs the line {BEGIN} and, after it, the line {END}")
    parts = [part.replace("<", "&lt;") for device, rows in devices.items() for part in _section(device, rows, page)]
    page.write_text(before + "\n\n".join([BEGIN, *parts, END]) + after)


def _section(device: str, rows: Sequence[Row], page: Path) -> list[str]:
    from . import plots

    parts = [f"### {device}", tables.provenance(rows)]
    slug = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", device).lower()))
    if plots.ratios(rows, device, plot := page.with_name(f"{page.stem}-{slug}.png")):
        parts.append(f"![Speed against the fastest peer, across lengths and windows]({plot.name})")
    shown = [row for row in rows if row["suite"] in _ON_PAGE and row["pass"] != "backward"]
    return [*parts, tables.overview(shown)] if shown else parts
