"""What a worker process does for the runner. It keeps the current case's inputs between calls."""

import gc
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch

from . import machine, timing
from .attention import AttentionWork
from .cases import BACKWARD_PASSES, Case, Unsupported
from .changing import ChangingWork
from .decode import DecodeWork
from .implementations import Implementation
from .libraries import LibraryWork
from .model import ModelWork
from .rope import RopeWork
from .serving import ServingWork
from .timing import Fields

Work = AttentionWork | DecodeWork | ModelWork | ServingWork
_KINDS: dict[str, type[Work]] = {
    "model": ModelWork,
    "library": LibraryWork,
    "rope": RopeWork,
    "changing": ChangingWork,
    "cache": DecodeWork,
    "cache-count": DecodeWork,
    "serving": ServingWork,
    "serving-count": ServingWork,
}
_work: Work | None = None


def guarded(device: str, function: Callable[..., Fields], *arguments: Any) -> Fields:
    """The function's result, or its error as a row's fields."""
    try:
        reply = function(*arguments)
        timing.synchronize(device)
        return reply
    except Exception as error:
        reply = _failure(error)
    try:
        timing.synchronize(device)
        if reply["status"] == "out of memory":
            release()
    except RuntimeError:  # The error has broken the CUDA context.
        reply["status"] = "crashed"
    return reply


def warm(case: Case, implementation: Implementation, pass_: str) -> Fields:
    _work_for(case, implementation, pass_).warm(implementation, pass_)
    torch.cuda.empty_cache()
    return {"status": "ok"}


def measure(case: Case, implementation: Implementation, pass_: str, rounds: int) -> Fields:
    fields = _work_for(case, implementation, pass_).measure(implementation, pass_, rounds)
    return timing.untimed(fields) if machine.simulated(case.device) else fields


def release() -> Fields:
    """Hands memory back to the device, for the other workers."""
    global _work
    _work = None
    gc.collect()
    torch.cuda.empty_cache()
    return {}


def _work_for(case: Case, implementation: Implementation, pass_: str) -> Work:
    global _work
    if pass_ in BACKWARD_PASSES and not implementation.backward:
        raise Unsupported("it has no backward")
    if case.kind == "held" and machine.simulated(case.device):
        raise Unsupported("a simulated device runs one kernel at a time")
    if _work is None or _work.case != case:
        _work = None
        _work = _KINDS.get(case.kind, AttentionWork)(case)
    elif isinstance(_work, ModelWork):
        gc.collect()  # The last row's model may be in a reference cycle.
    return _work


def _failure(error: Exception) -> Fields:
    text = " ".join(str(error).split())
    if isinstance(error, Unsupported) or re.match(r"backend='\w+' cannot run", text):
        return {"status": "unsupported", "note": text}
    if isinstance(error, torch.OutOfMemoryError):
        return {"status": "out of memory", "note": text.partition(" Including")[0][:200]}
    if isinstance(error, ImportError) and "granite_swa_kernels" not in (error.name or ""):
        return {"status": "missing", "note": text[:200]}
    frames = re.sub(r'File "[^"]*/([^/"]+/[^/"]+)"', r'File "\1"', traceback.format_exc(limit=-8))
    return {"status": "failed", "note": f"{type(error).__name__}: {text}"[:400], "traceback": frames[-3000:]}
