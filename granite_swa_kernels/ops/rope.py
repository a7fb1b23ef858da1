"""`torch.ops.granite_swa.rope`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from . import vmap
from .arguments import Rope
from .checks import checked_rope_problem
from .op import Op, Run, apply

Results = tuple[Tensor, Tensor]


def rotate(a: Rope) -> Results:
    """What every interface calls, with values of any type."""
    if (results := ROPE.directly(a)) is None:
        if hasattr(a.q, "device_mesh"):
            from . import sharded

            results = sharded.call(ROPE.call, ROPE.converted(a), ("q", "k"), rope)
        else:
            results = ROPE.call(a)
    return results  # type: ignore[no-any-return]


def _rotate(a: Rope) -> Results:
    problem = checked_rope_problem(a)
    results = _empty_results(a)
    dispatch.run("rope", problem, a.backend, *results)
    return results


def _fake(a: Rope) -> Results:
    checked_rope_problem(a)
    return _empty_results(a)


def _empty_results(a: Rope) -> Results:
    return a.q.new_empty(a.q.shape), a.k.new_empty(a.k.shape)


class _Rope(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so neither q nor k is saved."""

    @staticmethod
    def forward(ctx: Any, a: Rope, run: Run, q: Tensor, k: Tensor) -> Any:
        ctx.save_for_backward(a.cos, a.sin)
        ctx.options = not a.inverse, a.backend
        return run(a)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *rotate(Rope(dq, dk, *ctx.saved_tensors, *ctx.options))


def _with_autograd(a: Rope, run: Run) -> Any:
    if torch.is_grad_enabled():
        if a.cos.requires_grad or a.sin.requires_grad:
            raise NotImplementedError("granite_swa rope has no gradient for cos and sin, and these require one")
        if a.q.requires_grad or a.k.requires_grad:
            return apply(_Rope, a, run, a.q, a.k)
    return run(a)


ROPE = Op("rope", Rope, _rotate, _fake, 2, _with_autograd)
rope: Callable[..., Results] = ROPE.overload
vmap.register(ROPE, ("q", "k"), _fake)
