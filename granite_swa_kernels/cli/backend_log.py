"""Finds out which backends run a piece of work."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from ..backends import dispatch, registry
from ..backends.declaration import Pass
from ..backends.problem import UNBOUNDED
from ..ops import attention, kvcache
from ..ops.arguments import Attention, AttentionBackward, KVCache
from ..ops.cache_checks import checked_cache_problem
from ..ops.checks import checked_problem


class Use(NamedTuple):
    backend: str
    which: Pass
    windowed: bool = False
    repeatable: bool = True  # whether its results repeat to the bit


class BackendLog(TorchDispatchMode):
    """Tells `listener` of every attention op under it: before it runs, since it may hang, and again afterwards, since
    a backend that does not compile is replaced.
    """

    def __init__(self, listener: Callable[[Use], None]) -> None:
        super().__init__()
        self._listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and importing Dynamo would cost each process seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._note(func, args)
        results = func(*args, **(kwargs or {}))
        self._note(func, args)
        return results

    def _note(self, func: Any, args: tuple[Any, ...]) -> None:
        if func is attention.attention:
            self._tell("forward", Attention(*args))
        elif func is attention.attention_backward:
            self._tell("backward", AttentionBackward(*args))
        elif func in (kvcache.attention_with_kvcache, kvcache.read_kvcache):
            self._tell("kvcache", KVCache(*args))

    def _tell(self, which: Pass, arguments: Any) -> None:
        problem: Any = checked_cache_problem(arguments) if which == "kvcache" else checked_problem(arguments)
        backend, windowed = dispatch.choose(which, problem, arguments.backend), problem.left != UNBOUNDED
        if (backend, which) == ("hopper", "kvcache"):  # it leaves short queries to another's decode kernel
            self._listener(Use(dispatch.decoding(problem).name, which, windowed))
        repeatable = which != "backward" or registry.DECLARED[backend].repeatable(problem)
        self._listener(Use(backend, which, windowed, repeatable))
