"""Rows as text. Every table is Markdown, aligned so that it also reads well in a terminal."""

from collections.abc import Sequence

from .cases import HELD_SMS
from .results import WORK, Row, fastest, grouped

_CLOCKS = {"host": "time until a call returns", "first-call": "compiles included", "count": "counts, not timings"}
_CLOCKS |= {"cache-count": _CLOCKS["count"], "changing": "time until a call returns, at a new length each call"}
_CLOCKS["serving-count"] = _CLOCKS["count"]
_CLOCKS["held"] = f"while another kernel holds {HELD_SMS} SMs"
_PASS_NAMES = {"both": "fwd+bwd", "chain": "fwd+bwd in a chain", "decode": "decode step", "train": "train step"}
_PASS_NAMES |= {"step": "1 token", "chunk": "16 tokens", "call": "host time"}
_PASS_NAMES |= {"single": "1 token", "drafts": "4 tokens", "prefill-chunk": "2,048 tokens", "mix": "chunks and decodes"}


def label(row: Row) -> str:
    layout = "" if row["layout"] == "dense" else f" {row['layout']}"
    window = f"w{row['window']}" if row["window"] else "full"
    return f"{row['model']} {row['batch']}x{row['length']}{layout} {window}"


def pass_name(row: Row) -> str:
    return _PASS_NAMES.get(row["pass"], str(row["pass"]))


def duration(us: float) -> str:
    value, unit = (us, "us") if us < 999.5 else (us / 1e3, "ms") if us < 999.5e3 else (us / 1e6, "s")
    return f"{_number(value)} {unit}"


def progress(row: Row) -> str:
    outcome = [duration(row["us"])] if "us" in row else []
    if "python_us" in row:
        outcome.append(f"{duration(row['python_us'])} from Python")
    if row["status"] != "ok" or not outcome:
        outcome.append(_note(row)[:160] or "counted")
    return f"{row['suite']}: {label(row)} {pass_name(row)}, {row['impl']}: {'; '.join(outcome)}"


def details(rows: Sequence[Row]) -> str:
    """Every row of one suite."""
    lines = []
    for row in (row for group in grouped(rows) for row in group):
        line = {"Case": label(row), "Pass": pass_name(row), "Implementation": row["impl"]}
        line |= _counts(row) if row["kind"].endswith("count") else _figures(row)
        lines.append(line | {"Note": _note(row)[:100]})
    return _table(lines)


def summary(rows: Sequence[Row]) -> str:
    """One line for each case and pass of one suite."""
    lines = []
    for group in grouped(rows):
        row = _ours(group)
        figures = _figures(row)
        line = {"Case": label(group[0]), "Pass": pass_name(group[0]), "Ours": _time(row)}
        line["From Python"] = figures["From Python"] if row.get("status") == "ok" else ""
        line["Backend"] = "" if row.get("impl") == "auto" else row.get("impl", "")
        line |= {name: figures[name] for name in ("TFLOP/s", "GB/s", "Of floor", "Peak MB")}
        line["Fastest peer"] = _fastest_peer(group) or "none ran"
        line["Fastest from Python"] = _fastest_peer(group, "python_us")
        lines.append(line | {name: figures[name] for name in ("vs any", "vs peer", "vs any from Python")})
    return _table(lines)


def overview(rows: Sequence[Row]) -> str:
    """One line for each case, with its passes side by side and the losses in bold."""
    lines = []
    for case in grouped(rows, WORK[:-1]):
        line = {"Case": label(case[0]) + (", all layers" if case[0]["kind"] == "stack" else "")}
        for first, *_ in grouped(rows, ("pass",)):
            group, name = [row for row in case if row["pass"] == first["pass"]], pass_name(first)
            row = _ours(group)
            line[name.capitalize()] = _time(row)
            line[f"Peer, {name}"] = _fastest_peer(group)
            for heading, figure in (("Ratio", "vs any"), ("Ratio from Python", "vs any from Python")):
                ratio = _figures(row)[figure]
                line[f"{heading}, {name}"] = f"**{ratio}**" if ratio.startswith("0.") else ratio
        lines.append(line | {"Note": next(filter(None, map(_note, (x for x in case if x["role"] == "ours"))), "")})
    return _table(lines)


def problems(rows: Sequence[Row]) -> str:
    """The rows that gave no trusted figure, by cause. Those that an implementation does not cover are left out."""
    bad = [row for row in rows if row["status"] not in ("ok", "unsupported")]
    lines = [
        {"Implementation": row["impl"], "Rows": str(1 + len(more)), "First": f"{label(row)} {pass_name(row)}"}
        | {"Cause": _note(row)[:160]}
        for row, *more in grouped(bad, ("impl", "status"))
    ]
    return _table(lines) if lines else ""


def title(rows: Sequence[Row]) -> str:
    clock = _CLOCKS.get(rows[0]["kind"])
    return f"{rows[0]['suite']} ({clock})" if clock else str(rows[0]["suite"])


def provenance(rows: Sequence[Row]) -> str:
    """A line for each run that the rows came from."""
    lines = []
    for run in {id(row["run"]): row["run"] for row in rows}.values():
        hardware = ", ".join(f"{name} {value}" for name, value in run["hardware"].items() if name != "name")
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        origin = f"`{run['command']}`" if "command" in run else run["source"]
        line = f"- {origin}, {run['date'][:10]}, commit {run['commit']}, {run['dtype']}. {hardware}; {versions}."
        if "tflops" in (rate := run.get("ceilings") or {}):
            line += f" Ceilings: copy {_number(rate['gb_per_s'])} GB/s, matmul {_number(rate['tflops'])} TFLOP/s."
        lines.append(line + (f" The budget ended before {run['not_run']} rows." if run.get("not_run") else ""))
    return "\n".join(lines)


def _ours(group: Sequence[Row]) -> Row:
    """`auto`, or else our fastest backend."""
    ours = [row for row in group if row["role"] == "ours"]
    return next((row for row in ours if row["impl"] == "auto"), None) or fastest(ours, "ours") or next(iter(ours), {})


def _time(row: Row) -> str:
    return duration(row["us"]) if row.get("status") == "ok" and "us" in row else row.get("status", "")


def _fastest_peer(group: Sequence[Row], clock: str = "us") -> str:
    peer = fastest(group, "peer", "bare", clock=clock)
    return f"{duration(peer[clock])} {peer['impl']}" if peer else ""


def _figures(row: Row) -> dict[str, str]:
    def shown(name: str, form: str = "") -> str:
        return "" if name not in row else form.format(row[name]) if form else _number(row[name])

    return {
        "Time": duration(row["us"]) if "us" in row else "",
        "From Python": duration(row["python_us"]) if "python_us" in row else "",
        "Spread": f"{(row['high'] - row['low']) / row['us']:.1%}" if row.get("samples", 0) > 1 else "",
        "TFLOP/s": shown("tflops"),
        "GB/s": shown("gb_per_s"),
        "Of floor": shown("of_floor", "{:.0%}"),
        "Peak MB": shown("peak_mb", "{:,.0f}"),
        "vs any": shown("vs_any", "{:.2f}x"),
        "vs peer": shown("vs_peer", "{:.2f}x"),
        "vs any from Python": shown("vs_python", "{:.2f}x"),
    }


def _counts(row: Row) -> dict[str, str]:
    names = {
        "Launches": "launches",
        "Blocks": "blocks",
        "DRAM bytes a token": "dram_per_token",
        "L2 bytes a token": "l2_per_token",
        "Tensor work over useful": "work_over_useful",
        "Busiest SM over mean": "busiest_sm",
        "Instructions a token": "instructions_per_token",
        "Spills": "spills",
    }
    return {heading: f"{row[name]:,}" if name in row else "" for heading, name in names.items()}


def _note(row: Row) -> str:
    if row["status"] != "ok":
        return f"{row['status']}: {row['note']}".replace("|", "/")
    return "includes waiting for the host" if row.get("host_bound") else row.get("note", "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(lines: Sequence[dict[str, str]]) -> str:
    """Columns that are empty throughout are left out."""
    widths = {name: max(len(line[name]) for line in lines) for name in lines[0]}
    widths = {name: max(width, len(name)) for name, width in widths.items() if width}
    cells = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}, *lines]
    return "\n".join(
        "| " + " | ".join(line[name].ljust(width) for name, width in widths.items()) + " |" for line in cells
    )
