"""Which backend runs a problem, and why another was refused."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import device, recording, registry, tables
from .declaration import Backend, BrokenError, Pass, UnusableError
from .problem import AnyProblem, CacheProblem, Problem

_warned: set[str] = set()
_failed: set[tuple[str, Pass, str]] = set()  # the backends, passes and classes whose kernels did not compile


class RefusedError(RuntimeError):
    """A named backend does not take this call."""


def run(which: Pass, problem: AnyProblem, requested: str, *results: Any) -> None:
    """Adds the pass to the plan that is being recorded. Kernels compile now, so nothing is written if they fail."""
    for backend in _candidates(which, problem, requested):
        try:
            return _plan(backend, which, problem, results)
        except BrokenError as error:
            # Backends draw different dropout masks, so one pass cannot change its backend alone.
            if requested != "auto" or (isinstance(problem, Problem) and problem.dropout_p):
                raise BrokenError(_cannot(backend.name, str(error))) from error
            _failed.add(_kernels(backend, which, problem))
            _warn(backend, error)


def choose(which: Pass, problem: AnyProblem, requested: str) -> str:
    """The name of the backend that `run` tries first."""
    with torch.cuda.device_of(problem.q):
        return next(_candidates(which, problem, requested)).name


def decoding(problem: CacheProblem) -> Backend:
    """Whose decode kernel `auto` takes."""
    return next(_usable((tables.decoder(problem),), "kvcache", problem), registry.DECLARED["triton"])


def _plan(backend: Backend, which: Pass, problem: AnyProblem, results: tuple[Any, ...]) -> None:
    with recording.attempt():
        getattr(backend.launchers(), which)(problem, *results)


def _candidates(which: Pass, problem: AnyProblem, requested: str) -> Iterator[Backend]:
    """A named backend is given or refused, never replaced."""
    if requested != "auto":
        if requested not in registry.names(which):
            offered = ", ".join(map(repr, ("auto", *registry.names(which))))
            raise ValueError(f"backend must be one of {offered}, got {requested!r}")
        try:
            reason = _refusal(registry.DECLARED[requested], which, problem)
        except UnusableError as error:
            raise type(error)(_cannot(requested, str(error))) from error
        if reason:
            raise RefusedError(_cannot(requested, reason))
        yield registry.DECLARED[requested]
        return
    if device.on_gpu(problem.q) and _serves(registry.DECLARED["triton"], which, problem):
        preferred = tables.preferred(problem, which) if isinstance(problem, (Problem, CacheProblem)) else ()
        yield from _usable(preferred, which, problem)
    yield registry.DECLARED["eager"]


def _usable(preferred: tuple[str, ...], which: Pass, problem: AnyProblem) -> Iterator[Backend]:
    for backend in map(registry.DECLARED.__getitem__, dict.fromkeys((*preferred, "triton"))):
        failed = _kernels(backend, which, problem) in _failed and not getattr(problem, "dropout_p", 0)
        if not failed and _serves(backend, which, problem) and not backend.outrun(problem, which):
            yield backend


def _serves(backend: Backend, which: Pass, problem: AnyProblem) -> bool:
    try:
        return _refusal(backend, which, problem) is None
    except BrokenError as error:
        _warn(backend, error)
    except UnusableError:
        pass
    return False


def _refusal(backend: Backend, which: Pass, problem: Any) -> str | None:
    registry.require(backend)
    if backend.architectures is not None and (reason := device.current().refusal(problem.q)):
        return reason
    if reason := backend.refusal(problem, which):
        return reason
    any_order = which == "backward" and not backend.repeatable(problem)
    if any_order and (problem.deterministic or recording.setting(torch._C._get_deterministic_algorithms)):
        return "it sums this call's dQ in no fixed order, and deterministic algorithms were asked for"
    return None


def _kernels(backend: Backend, which: Pass, problem: AnyProblem) -> tuple[str, Pass, str]:
    return backend.name, which, tables.class_of(problem) if isinstance(problem, (Problem, CacheProblem)) else ""


def _cannot(name: str, reason: str) -> str:
    return f"backend={name!r} cannot run this call: {reason}"


def _warn(backend: Backend, error: BrokenError) -> None:
    if backend.name not in _warned:
        _warned.add(backend.name)
        warnings.warn(f"granite_swa_kernels runs a slower backend in place of {backend.name}: {error}.", stacklevel=2)
