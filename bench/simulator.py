"""Counts what the compiled sm_90 kernels do, in the project's PTX simulator."""

import heapq
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from .timing import Fields

FOLDER = str(Path(__file__).resolve().parent.parent / "tools" / "ptxsim")


def h100(extension: bool = False) -> Any:
    """A context in which kernels run on CPU tensors. `extension` also builds `csrc/` for it."""
    if FOLDER not in sys.path:
        sys.path.insert(0, FOLDER)
    if extension:
        importlib.import_module("tests.simulated_extension").install()
    return importlib.import_module("ptxsim").device("sm_90")


def counts(launches: Sequence[Any], tokens: int, useful_flops: int) -> Fields:
    return {
        "launches": len(launches),
        "dram_per_token": sum(x.unique_read_bytes + x.unique_written_bytes for x in launches) // tokens,
        "l2_per_token": sum(x.read_bytes + x.written_bytes + x.atomic_bytes for x in launches) // tokens,
        "work_over_useful": round(sum(x.flops.total() for x in launches) / useful_flops, 2),
        "spills": sum(x.spills for x in launches),
    }


def busiest(launches: Sequence[Any]) -> Any:
    return max(launches, key=lambda launch: launch.read_bytes)


def instructions(launch: Any, tokens: int) -> int:
    """The SASS warp instructions of its loops, for each token."""
    return round(int(sum(x.executed for loop in launch.sass_loops for x in loop)) / tokens)


def busiest_sm(launches: Sequence[Any], sms: int = 132) -> tuple[int, float]:
    """The bytes that the busiest SM asks for and the mean, each summed over the launches.

    Each block in turn goes to the SM that has had the least so far, and so is free first.
    """
    most = 0
    for launch in launches:
        loads = [0] * sms
        for block in launch.read_bytes_by_cta:
            heapq.heapreplace(loads, loads[0] + block)
        most += max(loads)
    return most, sum(x.read_bytes for x in launches) / sms


def a_block_for_each_item() -> Any:
    """For `busiest_sm`. The blocks of Hopper's full kernels draw items from a counter, and the simulator runs them one
    after another, so the first would draw all.
    """
    return mock.patch("granite_swa_kernels.backends.hopper.launch._blocks", lambda items: items)
