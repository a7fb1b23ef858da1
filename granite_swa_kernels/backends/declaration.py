"""What a backend says of itself, in its `__init__.py`. That imports no kernel, so it loads on any machine."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from .problem import Problem

Pass = Literal["forward", "backward", "kvcache", "rope", "project"]
Options = TypeVar("Options", bound=tuple[Any, ...])
FROM_SM_80 = range(80, 1000)


class UnusableError(RuntimeError):
    """A backend cannot run on this machine."""


class BrokenError(UnusableError):
    """It should be able to. The message names the cause and the cure."""


class ProblemClass(NamedTuple):
    """The problems that share an entry of a table."""

    work: str  # "window", "full" or "decode"
    dim: int  # 64, 128 or 256
    bits: int  # 16 or 32

    def __str__(self) -> str:
        return f"{self.work}/d{self.dim}/{self.bits}bit"

    @property
    def light(self) -> bool:
        """Whether large tiles fit: not in float32, nor with head dims above 128."""
        return self.bits == 16 and self.dim <= 128


CLASSES = {
    str(kind): kind
    for kind in itertools.starmap(
        ProblemClass, itertools.product(("window", "full", "decode"), (64, 128, 256), (16, 32))
    )
}


@dataclass(frozen=True)
class Kernel(Generic[Options]):
    """A kernel whose options are in the tables. Users' tables hold its key and its candidates, so none may go."""

    key: str
    which: Pass
    options: type[Options]  # a named tuple. Tables leave out the fields that have their default.
    candidates: Callable[[ProblemClass], list[Options]]  # what `tune` may choose; none for a class that it never sees


@dataclass(frozen=True)
class Backend:
    """Its `launch.py` has a function for each pass, which takes the problem and writes every element of the results.

    forward(problem, out, lse)                          kvcache(problem, out, lse), which also appends
    backward(problem, out, lse, dout, dlse, gradients)  rope(problem, q_out, k_out)
    project(problem, out)

    With no limit on the left, `backward`'s out and lse may come from more keys than these. It gives these keys' part.
    The functions run on the stand-ins of `recording.py`.
    """

    name: str
    passes: tuple[Pass, ...]
    architectures: range | None  # compute capabilities, such as 90. None runs on any device.
    refusal: Callable[[Any, Pass], str | None] = lambda problem, which: None  # why it cannot run a problem
    repeatable: Callable[[Problem], bool] = lambda problem: True  # whether the gradients are, to the bit
    batch_invariant: bool = False  # whether it keeps that promise for every such problem that it does not refuse
    is_slower: Callable[[Any, Pass], bool] = lambda problem, which: False  # whether `auto` should pass it over
    tuned_for: Callable[[ProblemClass], bool] = lambda kind: False  # where a table may name it
    kernels: tuple[Kernel[Any], ...] = ()
    require: Callable[[int], None] = lambda capability: None  # raises `UnusableError` for what else it lacks

    def launchers(self) -> Any:
        try:
            return importlib.import_module(f".{self.name}.launch", __package__)
        except Exception as error:
            raise broken("its kernels do not import", error) from error


def broken(what: str, error: Exception) -> BrokenError:
    if isinstance(error.__cause__, Exception):  # for a fault in a function that a kernel calls, only this says what
        return broken(what, error.__cause__)
    cause = (str(error).strip().splitlines() or [""])[-1][:300]
    cure = "Install the Triton release that this torch asks for, a C compiler and Python's headers"
    return BrokenError(f"{what} ({type(error).__name__}: {cause}). {cure}")


def grid(options: Callable[..., Options], **values: list[Any]) -> list[Options]:
    """Every combination of the values."""
    return [
        options(**dict(zip(values, combination, strict=True))) for combination in itertools.product(*values.values())
    ]
