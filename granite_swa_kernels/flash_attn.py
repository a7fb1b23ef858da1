"""flash-attn 2.8's `flash_attn_func` and `flash_attn_varlen_func`, with `learnable_sink` added."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .api import banded_attention
from .checks import integer, number, require_tensors

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Attention over q `[B, Sq, Hq, D]` and k, v `[B, Sk, Hkv, D]`. Query `i` sits at key `i + Sk - Sq`.

    Args:
        window_size: How many keys a query sees to the left and to the right of its own. A negative entry sets no
            limit, and `causal` makes the right one 0.
        softcap: Applied if it is positive.
        alibi_slopes: Must be None.
        deterministic: Makes the gradients bitwise repeatable.
        return_attn_probs: Return `(out, lse, an empty tensor)`. It cannot be combined with dropout.
        learnable_sink: `[Hq]`, the `sinks` of `attention`.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, learnable_sink, None, None, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed as for `attention_varlen`. `block_table` must be None."""
    if block_table is not None:
        raise NotImplementedError("granite_swa_kernels.flash_attn does not support block_table")
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, learnable_sink, cu_seqlens_q, cu_seqlens_k, *options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if alibi_slopes is not None:
        raise NotImplementedError("granite_swa_kernels.flash_attn does not support alibi_slopes")
    if return_attn_probs and dropout_p:
        raise NotImplementedError("granite_swa_kernels.flash_attn does not support return_attn_probs with dropout")
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = (None if side < 0 else side for side in (integer("window_size", side) for side in window_size))
    require_tensors(q=q, k=k, v=v)
    scale = None if scale is None else number("softmax_scale", scale)
    cap = None if number("softcap", softcap) <= 0 else softcap

    dim = q.shape[-1]
    if padding := -dim % 8:  # zeros add nothing to a score
        scale = dim**-0.5 if scale is None else scale
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    # Of the backends that `auto` may take, only hopper sums in no fixed order.
    backend = "triton" if deterministic and q.is_cuda and q.dtype != torch.float64 else "auto"
    reach = left, 0 if causal else right
    out, lse = banded_attention(q, k, v, sinks, None, None, cu_q, cu_k, reach, scale, dropout_p, cap, backend)
    if padding:
        out = out[..., :-padding]
    if not return_attn_probs:
        return out
    return out, lse.masked_fill(lse.isneginf(), math.inf), out.new_empty(0)  # flash-attn marks an empty row with +inf
