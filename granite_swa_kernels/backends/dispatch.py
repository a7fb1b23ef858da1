"""Which backend runs a problem, and why another was refused."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import device, recording, registry, switches, tables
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
            if requested != "auto" or _keeps_its_backend(which, problem):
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
    launcher = getattr(backend.launchers(), which)
    with recording.attempt():
        launcher(problem, *results)


def _candidates(which: Pass, problem: AnyProblem, requested: str) -> Iterator[Backend]:
    """A named backend is given or refused, never replaced. Past the last backend, it raises."""
    off = switches.disabled()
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
    # On a cache, the other GPU backends leave some rows to triton's kernels.
    kernels = problem.q.is_cuda and not (which == "kvcache" and "triton" in off)
    if kernels and _serves(registry.DECLARED["triton"], which, problem):
        preferred = tables.preferred(problem, which) if isinstance(problem, (Problem, CacheProblem)) else ()
        yield from _usable(preferred, which, problem)
    elif kernels and _invariant(which, problem) and "triton" not in off and not registry.unavailable("triton"):
        yield from _candidates(which, problem, "triton")  # raises: eager's bits are not those of this GPU's other calls
    eager = registry.DECLARED["eager"]
    if reason := f"{switches.VARIABLE} names it" if "eager" in off else _refusal(eager, which, problem):
        raise RefusedError(f"no kernel takes this call, and {_cannot('eager', reason)}")
    yield eager


def _usable(preferred: tuple[str, ...], which: Pass, problem: AnyProblem) -> Iterator[Backend]:
    for name in dict.fromkeys((*preferred, "triton")):
        backend = registry.DECLARED[name]
        failed = _kernels(backend, which, problem) in _failed and not _keeps_its_backend(which, problem)
        passed_over = failed or name in switches.disabled()
        if not passed_over and _serves(backend, which, problem) and not backend.is_slower(problem, which):
            yield backend


def _keeps_its_backend(which: Pass, problem: AnyProblem) -> bool:
    """Backends differ in their dropout masks and their last bits, so one such call cannot change its backend alone."""
    return _invariant(which, problem) or bool(getattr(problem, "dropout_p", 0))


def _invariant(which: Pass, problem: AnyProblem) -> bool:
    """Gradients need only repeat, which `deterministic` asks for."""
    return which != "backward" and getattr(problem, "batch_invariant", False)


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
    if _invariant(which, problem) and not backend.batch_invariant:
        return "it is not batch-invariant"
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
