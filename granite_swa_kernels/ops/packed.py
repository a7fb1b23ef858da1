"""Attention in a traced graph, where only the run knows whether the batch is packed.

The ops have the schemas of `attention` and `attention_backward`, and take a dense batch with `cu_seqlens` beside it. If
these have entries the packed kernels run, and otherwise the dense ones. `torch.cond` would run the forward again in the
backward pass, and wait for the device in each layer.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ..backends.problem import Gradients, empty_results
from . import attention as ops
from .arguments import Attention, AttentionBackward
from .op import library

_OPTIONS = Attention._fields.index("q_offset")  # the fields before it are tensors


def attention_in_documents(a: Attention, reads_on_host: bool) -> Tensor:
    """`reads_on_host` says that the eager backend will run, which keeps the op out of Inductor's CUDA graphs."""
    if torch.is_autocast_enabled(a.q.device.type):
        a = Attention(*ops.autocast_inputs(a[:3]), *a[3:])  # type: ignore[arg-type, call-arg]
    a = a._replace(training=torch.is_grad_enabled() and a.q.requires_grad)
    out: Tensor = (_UNCAPTURED if reads_on_host else _CAPTURED)(*a)[0]
    return out


def _for_kernels(a: Any) -> Any:
    """The arguments in dense or packed form. A packed batch is the first in its cache, which may have more slots."""
    if type(a.cu_seqlens_q) is not Tensor or not len(a.cu_seqlens_q):  # FLOPs are also counted on fake tensors
        return a._replace(cu_seqlens_q=None, cu_seqlens_k=None)
    batch, tokens, heads, _ = a.q.shape
    rows = {
        name: getattr(a, name)[:, :tokens].flatten(0, 1) for name in ("q", "k", "v", "out", "dout") if name in a._fields
    }
    lse = {"lse": a.lse.view(heads, batch * tokens)} if "lse" in a._fields else {}
    return a._replace(**rows, **lse, key_mask=None, q_offsets=None, q_offset=None)


def _forward(a: Attention) -> tuple[Tensor, Tensor]:
    """`lse` has the dense shape in either form, and only the backward op reads it."""
    (batch, tokens, heads, _), (out, lse) = a.q.shape, ops.attention(*_for_kernels(a))
    return out.view(batch, tokens, heads, a.v.shape[3]), lse.view(batch, heads, tokens)


def _backward(a: Any) -> tuple[Tensor, ...]:
    dq, dk, dv, dsinks = ops.attention_backward(*_for_kernels(a))
    if dq.ndim == 3:
        dq, dk, dv = (x.unflatten(0, a.q.shape[:2]) for x in (dq, dk, dv))
        if spare := a.k.shape[1] - a.q.shape[1]:
            dk, dv = (F.pad(x, (0, 0, 0, 0, 0, spare)) for x in (dk, dv))
    return dq, dk, dv, dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_OPTIONS])
    ctx.options = inputs[_OPTIONS:]


def _gradients(op: Any, ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dq, dk, dv, dsinks = op(out, lse, dout, None, *tensors, *ctx.options)
    return dq, dk, dv, None if tensors[3] is None else dsinks, *[None] * (len(ctx.needs_input_grad) - 4)


def _define(name: str, like: Any, record: Any, real: Any, fake: Any, tags: list[torch.Tag]) -> Any:
    schema, flops = str(like._schema), flop_registry[like.overloadpacket]
    library.define(name + schema[schema.index("(") :], tags=[torch.Tag.pt2_compliant_tag, *tags])
    op = getattr(torch.ops.granite_swa, name)
    library.impl(name, lambda *values: real(record(*values)), "CompositeExplicitAutograd")
    torch.library.register_fake(op.default, lambda *values: tuple(fake(record(*values))), lib=library)
    register_flop_formula(op, get_raw=True)(
        lambda *values, out_val: flops(*_for_kernels(record(*values)), out_val=None)
    )
    return op.default


def _define_both(name: str, *tags: torch.Tag) -> Any:
    forward = _define(name, ops.attention, Attention, _forward, lambda a: empty_results(a.q, a.v), [*tags])
    backward = _define(
        f"{name}_backward",
        ops.attention_backward,
        AttentionBackward,
        _backward,
        lambda a: Gradients.empty(a.q, a.k, a.v, a.sinks),
        [*tags],
    )
    torch.library.register_autograd(forward, partial(_gradients, backward), setup_context=_save, lib=library)
    return forward


_CAPTURED = _define_both("_attention_in_documents")
_UNCAPTURED = _define_both("_attention_in_documents_uncaptured", torch.Tag.cudagraph_unsafe)
