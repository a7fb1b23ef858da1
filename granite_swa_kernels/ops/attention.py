"""`torch.ops.granite_swa.attention` and `attention_backward`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Gradients, Problem, empty_results
from ..backends.recording import step
from . import flops, vmap
from .arguments import Attention, AttentionBackward
from .checks import check_results, checked_problem
from .op import Op, Run, apply, refusing_backward, uncast

Results = tuple[Tensor, Tensor]
_OPTIONS = Attention._fields.index("q_offset")  # the fields before it are tensors
_RESULTS = "out", "lse"
_TRAINING = Attention._fields.index("training")


def attend(a: Attention) -> Results:
    """What every interface calls, with values of any type. It draws the dropout seed."""
    if type(a.dropout_p) is not float or a.dropout_p or (results := FORWARD.directly(a)) is None:
        a = FORWARD.converted(a)
        if a.dropout_p:
            a = a._replace(seed=torch.randint(2**62, (), device=a.q.device))
        if hasattr(a.q, "device_mesh"):
            from . import sharded

            return sharded.call(_attend_converted, _autocast(a), _RESULTS, attention)  # type: ignore[no-any-return]
        for name, x in zip(a._fields[:_OPTIONS], a, strict=False):
            if hasattr(x, "device_mesh"):  # as the sinks of a layer whose projections return their local shards
                raise TypeError(f"{name} is a DTensor and q is not. If q is this rank's part, pass {name}.to_local()")
        results = _attend_converted(a)
    return results  # type: ignore[no-any-return]


def _attend_converted(a: Attention) -> Results:
    return FORWARD.directly(a) or attention(*a)


def _forward(a: Attention) -> Results:
    problem = checked_problem(a)
    results = empty_results(a.q, a.v)
    if _is_empty(problem):
        dispatch.choose("forward", problem, a.backend)
        step(_fill_results, a.sinks, *results)
    else:
        dispatch.run("forward", problem, a.backend, *results)
    return results


def _forward_fake(a: Attention) -> Results:
    checked_problem(a)
    return empty_results(a.q, a.v)


def _backward(a: Any) -> tuple[Tensor, ...]:
    problem = checked_problem(a)
    check_results(problem, a.out, a.lse, a.dout, a.dlse)
    grads = Gradients.empty(a.q, a.k, a.v, a.sinks)
    if _is_empty(problem):
        step(_fill_gradients, a.sinks, a.lse, a.dlse, grads)
    else:
        dispatch.run("backward", problem, a.backend, a.out, a.lse, a.dout, a.dlse, grads)
    return tuple(grads)


def _is_empty(problem: Problem) -> bool:
    """No backend sees such a problem: TMA, for one, cannot describe an empty tensor."""
    return not (problem.q.numel() and problem.k.numel())


def _fill_results(sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def _fill_gradients(sinks: Tensor | None, lse: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    for gradient in grads:
        gradient.zero_()
    if sinks is not None and dlse is not None:
        weights = (sinks[:, None] - lse).exp().masked_fill(lse.isneginf(), 0)
        grads.dsinks.copy_((weights * dlse).movedim(-2, 0).flatten(1).sum(1))


class _Attention(torch.autograd.Function):
    """`torch.library.register_autograd` takes time quadratic in an op's arguments: here 60 us on every call."""

    @staticmethod
    def forward(ctx: Any, a: Attention, run: Run, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        results = run(tuple.__new__(Attention, (*a[:_TRAINING], True, *a[_TRAINING + 1 :])))  # `_replace` is slow
        ctx.save_for_backward(*results, *a[:_OPTIONS])
        ctx.options = a[_OPTIONS:]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        a = AttentionBackward(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *tensors, *ctx.options)
        dq, dk, dv, dsinks = BACKWARD.directly(a) or attention_backward(*a)
        return None, None, dq, dk, dv, None if a.sinks is None else dsinks


def _with_autograd(a: Attention, run: Run) -> Any:
    q, k, v, sinks = a.q, a.k, a.v, a.sinks
    if torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
    ):
        return apply(_Attention, a, run, q, k, v, sinks)
    return run(a)


def _cast(a: Attention, dtype: torch.dtype) -> Attention:
    """q, k and v alone: `torch.library.register_autocast` would round the sinks too, and to one fixed dtype."""
    if a.q.dtype is a.k.dtype is a.v.dtype is dtype:
        return a
    return Attention._make((*autocast_inputs(a[:3], dtype), *a[3:]))


def _autocast(a: Attention) -> Attention:
    """For the rules of DTensor and `vmap`, which check a call before it reaches autocast."""
    device = "cuda" if a.q.is_cuda else "cpu"
    return _cast(a, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else a


def autocast_inputs(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    dtype = dtype or torch.get_autocast_dtype(tensors[0].device.type)
    return [
        x.to(dtype=dtype) if x.dtype not in (dtype, torch.float64) and x.is_floating_point() else x for x in tensors
    ]


def _backward_fake(a: Any) -> tuple[Tensor, ...]:
    check_results(checked_problem(a), a.out, a.lse, a.dout, a.dlse)
    return tuple(Gradients.empty(a.q, a.k, a.v, a.sinks))


_first_order = partial(refusing_backward, "granite_swa attention has no second derivative")
FORWARD = Op("attention", Attention, _forward, _forward_fake, 2, _with_autograd, _cast)
BACKWARD = Op("attention_backward", AttentionBackward, _backward, _backward_fake, 4, _first_order, uncast)
attention: Callable[..., Results] = FORWARD.overload
attention_backward = BACKWARD.overload

vmap.register(FORWARD, _RESULTS, lambda a: _forward_fake(_autocast(a)))
vmap.register(BACKWARD, ("q", "k", "v", "sinks"), _backward_fake)
FORWARD.register_flops(lambda a: flops.forward_flops(checked_problem(a)))
BACKWARD.register_flops(lambda a: flops.backward_flops(checked_problem(a)))
