"""The `info` command: versions, the device, and which backends can run."""

import contextlib
import sys

import torch

from ..api import attention, attention_with_kvcache
from ..backends import device, registry
from ..backends.declaration import BrokenError
from ..backends.dispatch import RefusedError
from .machine import default_device, facts


def run() -> int:
    try:
        rows = facts()
    except ValueError as error:
        sys.exit(f"granite-swa info: {error}")
    for label, value in rows.items():
        print(f"{label:<21}{value}", flush=True)
    for name in registry.DECLARED:
        reason = registry.unavailable(name) or _fault(name)
        print(f"{'backend ' + name:<21}{'usable' if reason is None else f'not usable: {reason}'}", flush=True)
    return 0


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
