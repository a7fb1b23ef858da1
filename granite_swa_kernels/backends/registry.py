"""The backends, which of them this machine can run, and what `tune` may choose among them."""

from typing import Any

from . import cuda, device, eager, hopper, torch, triton
from .declaration import CLASSES, Backend, Pass, UnusableError

DECLARED: dict[str, Backend] = {x.BACKEND.name: x.BACKEND for x in (eager, triton, hopper, cuda, torch)}


def names(which: Pass) -> tuple[str, ...]:
    return tuple(name for name, backend in DECLARED.items() if which in backend.passes)


BACKENDS, CACHE_BACKENDS = names("forward"), names("kvcache")


def require(backend: Backend) -> None:
    """Raises `UnusableError` unless the backend can run on the current device."""
    if (architectures := backend.architectures) is None:
        return
    capability = device.current().capability
    if capability == device.INTERPRETER:
        if backend is not triton.BACKEND:
            raise UnusableError("Triton's interpreter runs only the triton backend")
    elif capability not in architectures:
        newer = " or newer" if len(architectures) > 1 else ""
        raise UnusableError(f"it needs sm_{architectures[0]}{newer}, and this GPU is sm_{capability}")
    backend.require(capability)
    backend.launchers()


def unavailable(name: str) -> str | None:
    """`require`'s reason, or None."""
    try:
        require(DECLARED[name])
    except UnusableError as error:
        return str(error)
    return None


def choices(name: str, capability: int) -> dict[str, list[Any]]:
    """The values that each key of a class's entry may take, as a table spells them."""
    kind, found = CLASSES[name], dict[str, list[Any]]()
    for backend in DECLARED.values():
        if backend.tuned_for(kind) and (backend.architectures is None or capability in backend.architectures):
            for which in backend.passes:
                if which in ("forward", "backward") or (which, kind.work) == ("kvcache", "decode"):
                    found.setdefault(which, []).append(backend.name)
            for kernel in backend.kernels:
                if candidates := kernel.candidates(kind):
                    found[kernel.key] = list(map(spelled, candidates))
    return found


def spelled(options: Any) -> dict[str, Any]:
    """A kernel's options as keywords, without those that have their default."""
    return {name: x for name, x in options._asdict().items() if (name, x) not in options._field_defaults.items()}


def owner(key: str) -> tuple[str, Pass]:
    """The backend and the pass of a table's kernel."""
    return next((x.name, kernel.which) for x in DECLARED.values() for kernel in x.kernels if kernel.key == key)
