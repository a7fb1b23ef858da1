"""`python -m bench` measures; `python -m bench report` turns results into tables and plots."""

import argparse
import contextlib
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

import torch

from . import machine, report, results, suites, tables
from .cases import BATCH_LAYOUTS, MODELS, PASSES
from .implementations import IMPLEMENTATIONS
from .runner import Runner

ROOT = Path(__file__).resolve().parent.parent
SELECTORS = ("models", "layouts", "windows", "lengths", "batches", "passes", "implementations")
MOST_WORKERS = 16
GB_PER_WORKER = 5


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def window(text: str) -> int | None:
    return None if text == "full" else positive(text)


def measure(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    passes = dict.fromkeys(pass_ for kind in PASSES.values() for pass_ in kind)
    select = parser.add_argument_group("selectors", "Each replaces that axis in every chosen suite.").add_argument
    parser.add_argument(
        "--suite", nargs="+", default=(), choices=suites.SUITE_NAMES, help="default: all of the device's"
    )
    select("--model", dest="models", nargs="+", choices=MODELS)
    select("--layout", dest="layouts", nargs="+", choices=(*BATCH_LAYOUTS, "paged", "fp8", "skewed"))
    select("--window", dest="windows", nargs="+", type=window, metavar="KEYS|full")
    select("--length", dest="lengths", nargs="+", type=positive, metavar="TOKENS")
    select("--batch", dest="batches", nargs="+", type=positive, metavar="ROWS")
    select("--pass", dest="passes", nargs="+", choices=passes)
    select("--impl", dest="implementations", nargs="+", choices=(*suites.GROUPS, *IMPLEMENTATIONS))
    option = parser.add_argument
    option("--smoke", action="store_true", help="one short case of each suite, timed for one round")
    option("--seed", type=int, default=0, help="of the shapes in the `drawn` suite (default: 0)")
    option("--list", action="store_true", help="print the cases and stop")
    option("--device", choices=("cuda", "cpu"), help="default: cuda if there is one")
    option("--budget", type=positive, metavar="SECONDS", help="stop after this long (default: 480, or 900 on a CPU)")
    option("--timeout", type=positive, metavar="SECONDS", help="for one row (default: 90, or 300 on a CPU)")
    option("--rounds", type=positive, help="bursts of calls to time for each row (default: 3)")
    option("--workers", type=positive, help="processes that compile ahead (default: one a core, or 1 on a CPU)")
    option("--commit", help="recorded in the results (default: from git)")
    option("--output", type=Path, metavar="FILE", help="default: a new file under bench/results/")
    args = parser.parse_args(arguments)

    gpu = args.device != "cpu" and torch.cuda.is_available()
    if args.device == "cuda" and not gpu and not args.list:
        parser.error("--device cuda: torch sees no GPU")
    if gpu and machine.dry():
        parser.error("this device computes nothing, so no row could pass its check: run `python -m bench.host` on it")
    device = args.device or ("cuda" if gpu else "cpu")
    selectors = {name: getattr(args, name) for name in SELECTORS if getattr(args, name)}
    try:
        jobs = suites.plan(device, args.suite, args.smoke, args.seed, **selectors)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for job in jobs:
            columns = (" ".join(dict.fromkeys(x)) for x in zip(*((x.name, p) for x, p in job.rows), strict=True))
            print(f"{job.suite}: {tables.label(results.new_row(job, *job.rows[0]))}", *columns, sep="; ")
        return 0

    now = datetime.now(timezone.utc)
    path = args.output or ROOT / "bench" / "results" / f"{device}-{now:%Y%m%d-%H%M%S}.json"
    run = results.Results(
        path,
        command=_command(arguments),
        date=now.isoformat(timespec="seconds"),
        commit=args.commit or _commit(),
        dtype="bfloat16" if gpu else "float32",
        **machine.describe(device),
    )
    workers = min(machine.cores(), MOST_WORKERS, run.header["hardware"].get("memory_gb", 0) // GB_PER_WORKER)
    runner = Runner(
        run,
        device,
        budget=args.budget or (480 if gpu else 900),
        timeout=args.timeout or (90 if gpu else 300),
        workers=args.workers or max(1, workers),
        rounds=args.rounds or (1 if args.smoke else 3),
    )
    with contextlib.suppress(KeyboardInterrupt):
        runner.run(jobs)
    devices = results.load([path])
    print(
        f"\n{report.text(devices)}\n\nWrote {path} in {run.header['seconds']} s; {run.header['not_run']} rows not run."
    )
    ours = [row for rows in devices.values() for row in rows if row["role"] == "ours"]
    return int(any(row["status"] in ("wrong", "failed", "crashed", "timed out") for row in ours))


def write_report(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench report", description="Writes the docs' tables and plots.")
    parser.add_argument("files", nargs="+", type=Path, help="results; a later file replaces the rows that it repeats")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="default: %(default)s")
    parser.add_argument("--print", action="store_true", help="print every row, and write nothing")
    args = parser.parse_args(arguments)
    try:
        devices = results.load(args.files)
        if not devices:
            raise ValueError("these files hold no rows")
        if args.print:
            print(report.text(devices))
        else:
            report.write_docs(devices, args.page)
            print(f"Wrote {args.page} and its plots.")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


def _command(arguments: Sequence[str]) -> str:
    """The command without the options that belong to one machine."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output")
    parser.add_argument("--commit")
    return shlex.join(["python", "-m", "bench", *parser.parse_known_args(arguments)[1]])


def _commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()


def main(arguments: Sequence[str]) -> int:
    return write_report(arguments[1:]) if arguments and arguments[0] == "report" else measure(arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either signal ends the run with its table.
    sys.exit(main(sys.argv[1:]))
