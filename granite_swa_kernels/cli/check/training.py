"""The parts that run a forward and a backward pass."""

import itertools
import random
from typing import Any

import torch

from ...api import apply_rope, attention, attention_varlen
from ...backends import dispatch
from ...backends.hopper import FEWEST_QUERIES_AN_SM
from ...backends.problem import RopeProblem
from ..backend_log import Use
from ..calls import Results, check_by_head, cumulative, padding
from ..workers import note
from .size import Size
from .verify import verify


def dense(
    size: Size,
    window: int | None,
    *,
    batch: int | None = None,
    padded: bool = False,
    softcap: float | None = None,
    batch_invariant: bool = False,
    **layer: Any,
) -> None:
    batch = batch or -(-_tokens(size, window) // size.length)
    key_mask = padding(batch, size.length, size.where) if padded else None
    inputs = size.layer(**layer).inputs((batch, size.length), (batch, size.length))
    _verify(size, attention, inputs, batch_invariant, window=window, key_mask=key_mask, softcap=softcap)


def packed(size: Size, window: int | None, *, long: bool = False) -> None:
    """Many documents, one of them empty, and then rows in none. Or two long ones, which may go to torch's kernels."""
    tokens = 2 * size.length if long else _tokens(size, window)
    cuts = [0, *sorted(random.sample(range(tokens - 5), 2 + tokens // 400)), tokens - 5]
    lengths = [size.length - 50, size.length + 50] if long else [0, *(b - a for a, b in itertools.pairwise(cuts))]
    cu = cumulative(lengths, size.where)
    inputs = size.layer().inputs((tokens,), (tokens,))
    _verify(size, attention_varlen, inputs, False, window=window, cu_seqlens_q=cu, cu_seqlens_k=cu)


def rope(size: Size) -> None:
    """The oracle has no RoPE, so the fallback in float64 stands for it. The kernel rounds once."""
    layer, shape = size.layer(), (-(-size.tokens // size.length), size.length)
    q, k, *_ = layer.inputs(shape, shape)
    angles = 7 * torch.rand(*shape, layer.dim // 2, device=size.where)
    cos, sin = angles.cos(), angles.sin()
    note(Use(dispatch.choose("rope", RopeProblem(q, k, cos, sin, 1.0), "auto"), "rope"))

    def check(results: Results) -> None:
        exact = apply_rope(q.double(), k.double(), cos, sin, backend="eager")
        for (name, result), want in zip(results.items(), exact, strict=True):
            if not torch.allclose(result.double(), want, rtol=torch.finfo(q.dtype).eps, atol=1e-5):
                raise AssertionError(f"the rotated {name} is off by {(result - want).abs().max():.3g}")

    verify(lambda: dict(zip("qk", apply_rope(q, k, cos, sin), strict=True)), check, size.repeats)


def _tokens(size: Size, window: int | None) -> int:
    """Even when quick, enough for `auto` to take hopper's window backward."""
    return max(size.tokens, FEWEST_QUERIES_AN_SM * size.processors // size.layer().kv_heads if window else 0)


def _verify(size: Size, attend: Any, inputs: list[torch.Tensor], batch_invariant: bool, **options: Any) -> None:
    *leaves, dout = inputs

    def run() -> Results:
        q, k, v, sinks = (x.detach().requires_grad_() for x in leaves)
        out, lse = attend(q, k, v, sinks=sinks, return_lse=True, batch_invariant=batch_invariant, **options)
        dq, dk, dv, dsinks = torch.autograd.grad(out, (q, k, v, sinks), dout)
        return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv, "dsinks": dsinks}

    verify(run, lambda results: check_by_head(results, *inputs, **options), size.repeats)
