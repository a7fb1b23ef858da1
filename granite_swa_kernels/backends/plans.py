"""Keeps the plans of an op: plan once, launch many times."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import recording
from .recording import Plan

MOST_PLANS = 64  # of one op, for one set of optional arguments
_MOST_TRIES = 32  # a new plan is stale already if another thread changed a setting meanwhile, or a library failed
_stores: "weakref.WeakSet[Plans]" = weakref.WeakSet()


class Plans:
    """The plans of `function` for arguments of one set of types, the last used first.

    A plan has no state, and the tuple is replaced whole, so threads need no lock: at worst a plan is recorded twice.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.plans: tuple[Plan, ...] = ()
        _stores.add(self)

    def replay(self, arguments: Any) -> Any:
        """The results, or None if no plan fits."""
        plans = self.plans
        for plan in plans:
            if (results := plan(arguments)) is not None:
                if plan is not plans[0]:
                    index = plans.index(plan)
                    self.plans = (plan,) + plans[:index] + plans[index + 1 :]  # noqa: RUF005
                return results
        return None

    def run(self, arguments: Any) -> Any:
        """Triton launches on the current device, so each plan requires that to be q's."""
        with torch.cuda.device_of(arguments.q):
            for _ in range(_MOST_TRIES):
                if (results := self.replay(arguments)) is not None:
                    return results
                plan = recording.record(self._on_device, arguments)
                self.plans = plan, *self.plans[: MOST_PLANS - 1]
        raise RuntimeError(f"no plan fits this call, though it was planned {_MOST_TRIES} times: settings keep changing")

    def _on_device(self, arguments: Any) -> Any:
        if arguments.q.is_cuda:
            recording.setting(torch._C._cuda_getDevice)
        return self._function(arguments)


def clear() -> None:
    """Forgets every plan. Whoever changes a table in memory must call this."""
    for store in list(_stores):
        store.plans = ()
