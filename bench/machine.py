"""What a run ran on: hardware, versions and measured ceilings."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

from granite_swa_kernels.cli import machine

from . import timing
from .timing import Fields

PACKAGES = re.compile(r"triton|transformers|nvidia.cudnn.*|flash.attn.*|fa3.fwd|fla.core")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def simulated(device: str) -> bool:
    return device == "cuda" and machine.simulated()


def dry() -> bool:
    """Whether the simulated device computes nothing."""
    return "CUDASIM_DRY" in os.environ


def describe(device: str) -> Fields:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = named[1] if named else platform.machine()
    hardware: Fields = {"name": cpu, "cores": cores(), "threads": torch.get_num_threads()}
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {d.name: d.version for d in importlib.metadata.distributions() if PACKAGES.fullmatch(d.name or "")}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = {
            "name": gpu.name,
            "arch": f"sm_{gpu.major}{gpu.minor}",
            "sms": gpu.multi_processor_count,
            "memory_gb": round(gpu.total_memory / 1e9),
            "cpu": cpu,
            "cores": cores(),
        }
    return {"hardware": hardware, "versions": versions}


def ceilings(device: str, rounds: int) -> Fields:
    """A large copy, counting bytes read and written, and a large matrix product, timed like every other row."""
    if simulated(device):
        return {}
    size, side, dtype = (2**30, 8192, torch.bfloat16) if device == "cuda" else (2**28, 2048, torch.float32)
    source = torch.randn(size // 4, device=device)
    target = source.clone()
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    other = torch.randn_like(matrix).T
    matrix @ other  # Loads the library.
    copy = timing.device_time(lambda: target.copy_(source), device, rounds)["us"]
    matmul = timing.device_time(lambda: matrix @ other, device, rounds)["us"]
    return {"gb_per_s": float(f"{2 * size / copy / 1e3:.4g}"), "tflops": float(f"{2 * side**3 / matmul / 1e6:.4g}")}
