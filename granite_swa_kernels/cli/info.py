"""The `info` command: versions, the device, and which backends can run."""

import platform
from importlib import metadata

import torch

from .. import __version__
from ..backends import registry


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({platform.machine()}), torch threads: {torch.get_num_threads()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB)"


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def run() -> int:
    rows = {
        "granite_swa_kernels": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
        "triton": _version("triton"),
        "transformers": _version("transformers"),
        "CUDA extension": registry.extension_fault() or "loads",
        "device": describe_device(default_device()),
    }
    for name in dict.fromkeys(registry.BACKENDS + registry.CACHE_BACKENDS):
        reason = registry.unavailable(name)
        rows[f"backend {name}"] = "usable" if reason is None else f"not usable: {reason}"
    for label, value in rows.items():
        print(f"{label:<21}{value}")
    return 0


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
