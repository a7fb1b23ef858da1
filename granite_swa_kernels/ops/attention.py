"""`torch.ops.granite_swa.*`: schemas, fake tensors, autograd, autocast and FLOP formulas."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..backends import registry
from ..backends.problem import Gradients, empty_results
from . import flops
from .checks import check_results, checked_problem
from .merge import merge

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
_library.define(
    "merge_attention(Tensor[] outs, Tensor[] lses, Tensor? sinks) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
attention = torch.ops.granite_swa.attention.default
attention_backward = torch.ops.granite_swa.attention_backward.default
merge_attention = torch.ops.granite_swa.merge_attention.default


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_problem(*arguments[:-1])
    backend = registry.load(registry.choose(problem, arguments[-1], "forward"))
    out, lse = empty_results(problem.q, problem.v)
    with torch.cuda.device_of(problem.q):
        backend.forward(problem, out, lse)
    return out, lse


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_problem(*arguments[:-1])
    return empty_results(problem.q, problem.v)


def _backward(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    problem = checked_problem(*arguments[:-1])
    check_results(problem, out, lse, dout, dlse)
    backend = registry.load(registry.choose(problem, arguments[-1], "backward"))
    grads = Gradients.empty(*arguments[:4])
    with torch.cuda.device_of(problem.q):
        backend.backward(problem, out, lse, dout, dlse, grads)
    return tuple(grads)


def _backward_fake(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(Gradients.empty(*arguments[:4]))


class _Attention(torch.autograd.Function):
    """`torch.library.register_autograd` takes time quadratic in an op's arguments: here 60 us on every call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = below_autograd(attention, *arguments)
        ctx.save_for_backward(*results, *arguments[:_TENSORS])
        ctx.options = arguments[_TENSORS:]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        dq, dk, dv, dsinks = attention_backward(out, lse, dout, dlse, *tensors, *ctx.options)
        return dq, dk, dv, None if tensors[3] is None else dsinks, *[None] * (_TENSORS - 4 + len(ctx.options))


def _forward_autograd(*arguments: Any) -> Any:
    inputs = [x for x in arguments[:4] if x is not None]
    if any(unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("granite_swa attention has no derivative in forward mode")
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _Attention.apply(*arguments)
    return below_autograd(attention, *arguments)


def below_autograd(op: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _second_gradients(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("granite_swa attention has no second derivative")


def _forward_autocast(device_type: str, *arguments: Any) -> Any:
    """Casts q, k and v alone: `torch.library.register_autocast` would round the sinks too, and to one fixed dtype."""
    return without_autocast(device_type, attention, *autocast_inputs(device_type, arguments[:3]), *arguments[3:])


def autocast_inputs(device_type: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = torch.get_autocast_dtype(device_type)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


def without_autocast(device_type: str, op: Callable[..., Any], *arguments: Any) -> Any:
    """Autocast would otherwise reach inside the op, and round the eager backend's float32 products."""
    with torch.autocast(device_type, enabled=False):
        return op(*arguments)


def _forward_flops(*arguments: Any, out_val: Any) -> int:
    return flops.forward_flops(checked_problem(*arguments[:-1]))


def _backward_flops(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any, out_val: Any) -> int:
    return flops.backward_flops(checked_problem(*arguments[:-1]))


_library.impl(attention, _forward, "CompositeExplicitAutograd")
_library.impl(attention_backward, _backward, "CompositeExplicitAutograd")
_library.impl(merge_attention, merge, "CompositeImplicitAutograd")
_library.impl(attention, _forward_autograd, "Autograd")
for _device_type, _key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
    _library.impl(attention, partial(_forward_autocast, _device_type), _key)
    _library.impl(attention_backward, partial(without_autocast, _device_type, attention_backward), _key)
torch.library.register_fake(attention, _forward_fake, lib=_library)
torch.library.register_fake(attention_backward, _backward_fake, lib=_library)
torch.library.register_autograd(attention_backward, _second_gradients, lib=_library)
flops.register(torch.ops.granite_swa.attention, _forward_flops)
flops.register(torch.ops.granite_swa.attention_backward, _backward_flops)
