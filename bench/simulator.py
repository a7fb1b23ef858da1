"""Counts what the compiled sm_90 kernels do, in the project's PTX simulator."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def decode_counts(launch: Any, tokens: int) -> Fields:
    """The blocks are taken to go to the SMs in turn."""
    sms = importlib.import_module("ptxsim.counts").H100_SMS
    most = max(sum(launch.read_bytes_by_cta[sm::sms]) for sm in range(sms))
    issued = sum(x.executed for loop in launch.sass_loops for x in loop)
    return {"busiest_sm": round(most * sms / launch.read_bytes, 2), "instructions_per_token": round(issued / tokens)}
