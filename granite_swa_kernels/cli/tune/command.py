"""The `tune` command: checks and times the candidates on this GPU, and saves the winners where `auto` finds them."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch

from ...backends import device, registry, tables
from ...backends.declaration import CLASSES
from ...backends.tables import files
from ..arguments import seconds
from ..machine import simulated
from ..workers import Workers, worker_count
from . import trial
from .search import find_winners

DEFAULT_CLASSES = [f"{work}/d{dim}/16bit" for dim in (128, 64) for work in ("window", "full", "decode")]
_BYTES_A_WORKER = 2**31  # a CUDA context and a small problem, with room to spare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", type=seconds, default=300, metavar="SECONDS", help="when to stop (300)")
    parser.add_argument("--timeout", type=seconds, default=90, metavar="SECONDS", help="for one candidate (90)")
    parser.add_argument(
        "--classes",
        nargs="+",
        choices=list(CLASSES),
        default=DEFAULT_CLASSES,
        metavar="CLASS",
        help="{window,full,decode}/{d64,d128,d256}/{16bit,32bit}, most important first (default: d128 and d64, 16bit)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="the table to update (default: the one auto reads)")


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    if reason := registry.unavailable("triton") or (not torch.cuda.is_available() and "there is no GPU"):
        sys.exit(f"granite-swa tune: {reason}")
    capability, name = device.current().capability, torch.cuda.get_device_name()
    path: Path = args.output or files.user_path(capability)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"granite-swa tune: cannot write {path}: {error}")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        sys.exit(f"granite-swa tune: cannot write {path}")
    saved = _saved(path, capability, named=args.output is not None)

    count = worker_count(_BYTES_A_WORKER)
    print(
        f"Tuning on {name} (sm_{capability}) for at most {args.budget:g} s, compiling in {count} processes", flush=True
    )
    current = files.merged(tables.shipped(capability), saved)
    finished = []
    with Workers(count, args.timeout, preload=[trial.__name__, "triton"]) as workers:
        for class_name, winners in find_winners(args.classes, current, capability, workers, deadline):
            if simulated():
                continue
            saved = files.merged(saved, {class_name: winners})
            files.write(path, saved, capability, name)
            finished.append(class_name)
    if unfinished := [x for x in args.classes if x not in finished]:
        print(f"Left as they were: {' '.join(unfinished)}")
    nothing = "Saved nothing, since a simulated device cannot choose for a GPU" if simulated() else "Saved nothing"
    print(f"Saved {len(finished)} of {len(args.classes)} classes to {path}" if finished else nothing)
    return 0 if finished else 1


def _saved(path: Path, capability: int, named: bool) -> files.Table:
    """What the file holds that is to be kept."""
    if named and path.exists() and path.stat().st_size:
        try:
            table = files.read(path)
        except (OSError, ValueError, KeyError, TypeError):
            sys.exit(f"granite-swa tune: --output {path} is not a table, so it is left as it is")
        if path.resolve().parent == tables.SHIPPED.resolve():  # it has options that no other table supplies
            return table
    try:
        return files.read_tuned(path, capability)
    except files.UnusableTableError as error:
        print(f"Replacing {path}: {error}")
        return {}
