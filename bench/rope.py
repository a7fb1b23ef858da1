"""Measures RoPE and the attention after it, as one layer of a model runs them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from granite_swa_kernels import apply_rope

from .attention import AttentionWork
from .cases import BACKWARD_PASSES, Case
from .check import PROBE_QUERIES, against, verdict
from .implementations import Implementation
from .implementations.fold import Attend
from .timing import Fields

Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
THETA = 10000.0


def stock_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from transformers.models.granite_swa.modeling_granite_swa import apply_rotary_pos_emb

    q, k = apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


def fused_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half = q.shape[-1] // 2
    return apply_rope(q, k, cos[..., :half], sin[..., :half])


class RopeWork(AttentionWork):
    """A peer, and `by-name`, follow transformers' RoPE. Our other rows follow the fused one."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        sinks, dim = self.inputs[3].detach(), case.model.dim
        sinks.copy_(sinks.to(case.dtype))  # as a model holds them
        angles = torch.arange(case.shape[1])[None, :, None] * THETA ** (-torch.arange(0, dim, 2) / dim)
        self.tables = [x.repeat(1, 1, 2).to(case.device, case.dtype) for x in (angles.cos(), angles.sin())]

    def _layer(self, implementation: Implementation, window: int | None) -> Attend:
        attend, rotate = super()._layer(implementation, window), _rope_of(implementation)
        return lambda q, k, v, sinks: attend(*rotate(q, k, *self.tables), v, sinks)

    def _check(self, implementation: Implementation, pass_: str) -> Fields:
        """The attention on its own, then the rotation at the last tokens, by the same criterion."""
        attention = super()._check(implementation, pass_)
        if attention["status"] != "ok":
            return attention
        q, k = self.inputs[:2]
        run = partial(_last_tokens, backward=pass_ in BACKWARD_PASSES)
        results = run(_rope_of(implementation), q, k, *self.tables)
        ends = [x[:, -PROBE_QUERIES:] for x in (q, k, *self.tables)]
        plain, exact = run(stock_rope, *ends), run(stock_rope, *(x.double() for x in ends))
        return verdict({name: against(results[name], plain[name], exact[name]) for name in exact})


def _rope_of(implementation: Implementation) -> Rotate:
    return fused_rope if implementation.role == "ours" and implementation.name != "by-name" else stock_rope


def _last_tokens(rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> dict[str, Tensor]:
    """The inputs serve as the gradients of the results, too."""
    inputs = q.detach().requires_grad_(), k.detach().requires_grad_()
    results: tuple[Tensor, ...] = rotate(*inputs, cos, sin)
    results += torch.autograd.grad(results, inputs, inputs) if backward else ()
    names = "rotated q", "rotated k", "dq of RoPE", "dk of RoPE"
    return {name: x.detach()[:, -PROBE_QUERIES:] for name, x in zip(names, results, strict=False)}
