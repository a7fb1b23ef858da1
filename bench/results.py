"""The results file, and the figures that follow from it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cases import PASSES
from .implementations import Implementation
from .suites import SUITE_NAMES, Job

Row = dict[str, Any]
FORMAT = 1
MOST_BYTES = 2**24  # The default set writes under 1 MB.
# Rows that agree in these fields, on one device, did the same work.
WORK = ("kind", "model", "layout", "batch", "length", "window", "pass")
WITH_FLOOR = ("time", "held", "stack", "rope", "cache", "serving", "model")


def new_row(job: Job, implementation: Implementation, pass_: str) -> Row:
    case = job.case
    values = case.kind, case.model.name, case.layout, case.batch, case.length, case.window, pass_
    row = {"suite": job.suite, **dict(zip(WORK, values, strict=True))}
    row |= {"impl": implementation.name, "role": implementation.role}
    floored = case.kind in WITH_FLOOR and pass_ != "call"
    return row | dict(zip(("flops", "bytes"), case.work(pass_), strict=True)) if floored else row


class Results:
    """One run. Its file is whole, valid JSON at every moment, with a row on each line."""

    def __init__(self, path: Path, **header: Any) -> None:
        self.path = path
        self.header: dict[str, Any] = {"format": FORMAT}
        self._lines: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        self.update(**header)

    def update(self, **header: Any) -> None:
        self.header |= header
        self._write()

    def add(self, row: Row) -> None:
        if "us" not in row:
            row = {key: value for key, value in row.items() if key not in ("flops", "bytes")}
        self._lines.append(json.dumps(row, separators=(",", ":")))
        self._write()

    def _write(self) -> None:
        header = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in self.header.items())
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text("{\n" + header + '"rows": [\n' + ",\n".join(self._lines) + "\n]}\n")
        partial.replace(self.path)


def print_figures(figures: dict[str, Any], path: Path | None) -> None:
    """For a command that has no rows: JSON with a figure on each line, which is also saved if there is a path."""
    text = "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in figures.items()) + "\n}\n"
    print(text, end="")
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def load(paths: Sequence[Path]) -> dict[str, list[Row]]:
    """Each device's rows with their derived figures. A later file replaces the rows that it measured again.

    A file that names another `method` than ours counts as another device, so that no ratio mixes two clocks.
    """
    merged: dict[str, dict[tuple[Any, ...], Row]] = defaultdict(dict)
    for path in paths:
        run = _read(path)
        device = ", ".join(filter(None, (run["hardware"]["name"], run.get("method"))))
        for row in run.pop("rows"):
            rows, key = merged[device], (*(row[name] for name in WORK), row["impl"])
            if row["status"] not in ("missing", "skipped") or key not in rows:
                suite = rows.get(key, row)["suite"]
                rows[key] = row | _rates(row, run.get("ceilings") or {}) | {"suite": suite, "run": run}
    for rows in merged.values():
        for group in grouped(list(rows.values())):
            _compare(group)
    return {device: _in_order(list(rows.values())) for device, rows in merged.items()}


def _in_order(rows: list[Row]) -> list[Row]:
    """By suite, case and pass. A file lists first whatever was recorded while compiling."""
    ranks = {name: rank for rank, name in enumerate(SUITE_NAMES)}
    cases = sorted(grouped(rows, WORK[:-1]), key=lambda case: ranks.get(case[0]["suite"], len(ranks)))
    return [row for case in cases for row in sorted(case, key=lambda row: PASSES[row["kind"]].index(row["pass"]))]


def grouped(rows: Sequence[Row], fields: Sequence[str] = WORK) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in fields)].append(row)
    return list(groups.values())


def fastest(group: Sequence[Row], *roles: str, clock: str = "us") -> Row | None:
    """Among the rows that passed their check."""
    timed = [row for row in group if row["role"] in roles and row["status"] == "ok" and clock in row]
    return min(timed, key=lambda row: row[clock], default=None)


def _compare(group: list[Row]) -> None:
    """`vs_peer` counts only peers that compute the sinks. The others add the bare kernels."""
    for name, roles, clock in (
        ("vs_peer", ("peer",), "us"),
        ("vs_any", ("peer", "bare"), "us"),
        ("vs_python", ("peer", "bare"), "python_us"),
    ):
        best = fastest(group, *roles, clock=clock)
        for row in group:
            if best and row["status"] == "ok" and clock in row:
                row[name] = best[clock] / row[clock]


def _rates(row: Row, ceilings: dict[str, Any]) -> Row:
    if "flops" not in row:
        return {}
    rates = {"tflops": row["flops"] / row["us"] / 1e6, "gb_per_s": row["bytes"] / row["us"] / 1e3}
    if "tflops" in ceilings:
        rates["of_floor"] = max(rates[name] / ceilings[name] for name in ("tflops", "gb_per_s"))
    return rates


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is too large for a results file: over {MOST_BYTES:,} bytes")
    try:
        run = json.loads(path.read_text())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON that can be read: {error}") from error
    if not isinstance(run, dict) or run.get("format") != FORMAT or not {"hardware", "rows"} <= run.keys():
        raise ValueError(f"{path} is not a results file of format {FORMAT}")
    return run
