"""`torch.ops.granite_swa.attention` and `attention_backward`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Gradients, Problem, empty_results
from ..backends.recording import step
from . import flops
from .arguments import Attention, AttentionBackward
from .checks import check_results, checked_problem
from .op import Op, apply, library, refuse_forward_mode

Results = tuple[Tensor, Tensor]
_OPTIONS = Attention._fields.index("q_offset")  # the fields before it are tensors


def attend(a: Attention) -> Results:
    """What every interface calls, with values of any type. It draws the dropout seed."""
    if (run := FORWARD.direct(a)) is not None and not a.dropout_p:
        return _with_autograd(a, run)
    a = FORWARD.converted(a)
    return _run_forward(a._replace(seed=torch.randint(2**62, (), device=a.q.device)) if a.dropout_p else a)


def _run_forward(a: Attention) -> Results:
    run = FORWARD.direct(a)
    return attention(*a) if run is None else _with_autograd(a, run)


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
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, a: Attention, run: Any) -> Any:
        results = run(a)
        ctx.save_for_backward(*results, *a[:_OPTIONS])
        ctx.options = a[_OPTIONS:]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        a = AttentionBackward(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *tensors, *ctx.options)
        dq, dk, dv, dsinks = _run_backward(a)
        return dq, dk, dv, None if a.sinks is None else dsinks, None, None


def _with_autograd(a: Attention, run: Callable[[Attention], Results]) -> Results:
    q, k, v, sinks = a.q, a.k, a.v, a.sinks
    refuse_forward_mode("attention", q, k, v, sinks)
    if torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
    ):
        return apply(_Attention, q, k, v, sinks, a, run)  # type: ignore[no-any-return]
    return run(a)


def _run_backward(a: Any) -> Any:
    run = None if torch.is_grad_enabled() else BACKWARD.direct(a)
    return attention_backward(*a) if run is None else run(a)


def _second_gradients(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("granite_swa attention has no second derivative")


def _cast(a: Attention) -> Attention:
    """q, k and v alone: `torch.library.register_autocast` would round the sinks too, and to one fixed dtype."""
    q, k, v = autocast_inputs((a.q, a.k, a.v))
    return a._replace(q=q, k=k, v=v)


def autocast_inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


FORWARD = Op("attention", Attention, _forward, _forward_fake, results=2)
BACKWARD = Op(
    "attention_backward", AttentionBackward, _backward, lambda a: tuple(Gradients.empty(a.q, a.k, a.v, a.sinks)), 4
)
attention: Callable[..., Results] = FORWARD.overload
attention_backward = BACKWARD.overload

FORWARD.register_autograd(_with_autograd)
FORWARD.register_autocast(_cast, _run_forward)
FORWARD.register_flops(lambda a: flops.forward_flops(checked_problem(a)))
torch.library.register_autograd(attention_backward, _second_gradients, lib=library)
BACKWARD.register_autocast(lambda a: a, _run_backward)
BACKWARD.register_flops(lambda a: flops.backward_flops(checked_problem(a)))
