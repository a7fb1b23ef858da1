"""`torch.ops.granite_swa.*`: schemas, fake tensors, autograd and autocast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .backends.problem import Gradients, empty_results
from .checks import check_tensor, checked_problem

# The arguments of `checked_problem`, then the backend's name.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? key_mask, Tensor? q_offsets, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seed, SymInt? q_offset, SymInt? left, SymInt? right, float? scale, "
    "float dropout_p, float? softcap, str backend"
)
_TENSORS = _ARGUMENTS.count("Tensor")

_library = torch.library.Library("granite_swa", "DEF")
_library.define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag])
_library.define(
    f"attention_backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
attention = torch.ops.granite_swa.attention.default
attention_backward = torch.ops.granite_swa.attention_backward.default


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_problem(*arguments[:-1])
    backend = dispatch.load(dispatch.choose(problem, arguments[-1], "forward"))
    out, lse = empty_results(problem.q, problem.v)
    backend.forward(problem, out, lse)
    return out, lse


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_problem(*arguments[:-1])
    return empty_results(problem.q, problem.v)


def _backward(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    problem = checked_problem(*arguments[:-1])
    q = problem.q
    *batch, tokens, heads, _ = q.shape
    for name, tensor in (("out", out), ("dout", dout)):
        check_tensor(name, tensor, (q.dtype,), q.device, ((*batch, tokens, heads, problem.v.shape[-1]),))
    for name, rows in (("lse", lse), ("dlse", dlse)):
        if rows is not None:
            check_tensor(name, rows, (torch.promote_types(q.dtype, torch.float32),), q.device, ((*batch, heads, tokens),))
    backend = dispatch.load(dispatch.choose(problem, arguments[-1], "backward"))
    grads = Gradients.empty(*arguments[:4])
    backend.backward(problem, out, lse, dout, dlse, grads)
    return tuple(grads)


def _backward_fake(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(Gradients.empty(*arguments[:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, dsinks = attention_backward(out, lse, dout, dlse, *tensors, *ctx.options)
    return dq, dk, dv, None if tensors[3] is None else dsinks, *[None] * (_TENSORS - 4 + len(ctx.options))


def _second_gradients(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("granite_swa attention has no second derivative")


def _autocast(device_type: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Casts q, k and v alone: `torch.library.register_autocast` would round the sinks too, and to one fixed dtype."""
    dtype = torch.get_autocast_dtype(device_type)
    qkv = [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in arguments[:3]]
    with torch.autocast(device_type, enabled=False):
        return attention(*qkv, *arguments[3:])


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
_library.impl("attention", partial(_autocast, "cpu"), "AutocastCPU")
_library.impl("attention", partial(_autocast, "cuda"), "AutocastCUDA")
torch.library.register_fake(attention, _forward_fake, lib=_library)
torch.library.register_fake(attention_backward, _backward_fake, lib=_library)
torch.library.register_autograd(attention, _gradients, setup_context=_save, lib=_library)
torch.library.register_autograd(attention_backward, _second_gradients, lib=_library)
