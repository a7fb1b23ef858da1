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

from ..api import _reach
from ..backends.problem import Gradients, empty_results
from ..ops import attention as ops
from ..ops.arguments import Attention, AttentionBackward
from ..ops.op import library
from .mask import Mask

_OPTIONS = Attention._fields.index("q_offset")  # the fields before it are tensors


def attention_in_documents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: tuple[Tensor, Tensor],
    mask: Mask,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
) -> Tensor:
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = ops.autocast_inputs((q, k, v))
    offsets, offset = (mask.q_offset, None) if isinstance(mask.q_offset, Tensor) else (None, mask.q_offset)
    seed = torch.randint(2**62, (), device=q.device) if dropout_p else None
    options = offset, *_reach(mask.window, mask.causal), scale, dropout_p, softcap, "auto"
    op = _UNCAPTURED if mask.fallback else _CAPTURED
    out: Tensor = op(q, k, v, sinks, mask.key_mask, offsets, *documents, seed, *options)[0]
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
# The eager backend reads `cu_seqlens` on the host, so Inductor must leave it out of its CUDA graphs.
_UNCAPTURED = _define_both("_attention_in_documents_uncaptured", torch.Tag.cudagraph_unsafe)
