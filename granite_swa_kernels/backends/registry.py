"""Which backend runs a problem, and why another was refused."""

import functools
import importlib
from typing import Any, Literal

import torch

from . import device, tables
from .problem import Backend, CacheBackend, CacheProblem, Problem

BACKENDS = ("eager", "triton", "hopper")
CACHE_BACKENDS = ("eager", "triton", "cuda")
Pass = Literal["forward", "backward", "kvcache"]


@functools.cache
def load(name: str) -> Any:
    """A module that is a `Backend`, a `CacheBackend` or both."""
    return importlib.import_module(f".{name}.launch", __package__)


def unavailable(name: str) -> str | None:
    """Why the backend cannot run on this machine's current device, or None if it can."""
    if name == "eager":
        return None
    if name == "cuda" and (fault := extension_fault()):
        return f"the CUDA extension is {fault}"
    try:
        capability = device.current().capability
    except device.NoDeviceError as error:
        return str(error)
    if capability == device.INTERPRETER:
        return None if name == "triton" else "Triton's interpreter runs only the triton backend"
    if name == "hopper" and capability != 90:
        return f"it needs sm_90, and this GPU is sm_{capability}"
    if capability < 80:
        return f"it needs sm_80 or newer, and this GPU is sm_{capability}"
    reason: str | None = load(name).unavailable(capability) if name == "cuda" else None
    return reason


@functools.cache
def extension_fault() -> str | None:
    try:
        importlib.import_module(".._C", __package__)
    except ModuleNotFoundError:
        return "not built: install the package again with nvcc on the PATH"
    except ImportError as error:
        return f"not loadable: {error}"
    return None


def refusal(name: str, problem: Problem | CacheProblem) -> str | None:
    """Why the backend cannot run this problem on the current device, or None if it can."""
    if name != "eager" and (reason := unavailable(name) or device.current().refusal(problem.q)):
        return reason
    backend: Backend = load(name)
    cache_backend: CacheBackend = load(name)
    return backend.refusal(problem) if isinstance(problem, Problem) else cache_backend.cache_refusal(problem)


def check_name(requested: str, backends: tuple[str, ...]) -> None:
    if requested != "auto" and requested not in backends:
        raise ValueError(f"backend must be one of {', '.join(map(repr, ('auto', *backends)))}, got {requested!r}")


def choose(problem: Problem | CacheProblem, requested: str, which: Pass) -> str:
    """The name of the backend for one pass. A named backend is returned or refused, never replaced."""
    if requested == "auto" and not problem.q.is_cuda:
        return "eager"
    check_name(requested, CACHE_BACKENDS if which == "kvcache" else BACKENDS)
    with torch.cuda.device_of(problem.q):
        if requested == "auto":
            if refusal("triton", problem):
                return "eager"
            preferred: str = tables.entry(problem)[which]
            return "triton" if preferred == "triton" or refusal(preferred, problem) else preferred
        if reason := refusal(requested, problem):
            raise RuntimeError(f"backend={requested!r} cannot run this call: {reason}")
    return requested
