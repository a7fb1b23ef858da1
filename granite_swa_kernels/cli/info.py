"""The `info` command: versions, the device, and which backends can run."""

import contextlib
import platform
from importlib import metadata

import torch

from .. import __version__
from ..api import attention, attention_with_kvcache
from ..backends import cuda, device, registry
from ..backends.declaration import BrokenError, UnusableError
from ..backends.dispatch import RefusedError


def describe_device(where: torch.device) -> str:
    if where.type != "cuda":
        return f"CPU ({platform.machine()}), torch threads: {torch.get_num_threads()}"
    gpu = torch.cuda.get_device_properties(where)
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
        "CUDA extension": _extension(),
        "device": describe_device(default_device()),
    }
    for label, value in rows.items():
        print(f"{label:<21}{value}", flush=True)
    for name in registry.DECLARED:
        reason = registry.unavailable(name) or _fault(name)
        print(f"{'backend ' + name:<21}{'usable' if reason is None else f'not usable: {reason}'}", flush=True)
    return 0


def _extension() -> str:
    try:
        cuda.extension()
    except UnusableError as error:
        return str(error).removeprefix("the CUDA extension is ")
    return "loads"


def _fault(name: str) -> str | None:
    """Runs a window and a full layer of the 2b model. Only that shows whether the kernels compile."""
    backend = registry.DECLARED[name]
    where = default_device() if backend.architectures is None else device.current().memory
    q, k = (torch.zeros(1, 200, heads, 128, dtype=torch.float16, device=where) for heads in (20, 4))
    try:
        for window in (128, None) if "forward" in backend.passes else ():
            with contextlib.suppress(RefusedError):
                attention(q.requires_grad_(), k, k, window=window, backend=name).sum().backward()
        if "kvcache" in backend.passes:
            attention_with_kvcache(q[:, :1].detach(), k, k, 1, backend=name)
    except BrokenError as error:
        return str(error)
    return None


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
