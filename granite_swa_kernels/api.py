"""The public functions: their documentation, and their arguments in the ops' terms."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from .backends.problem import UNBOUNDED
from .ops import attention as attention_op
from .ops import kvcache, merge, rope
from .ops.arguments import Attention, KVCache, KVCacheOut, Rope
from .ops.values import flag, integer, number, require_tensors, tensor


class _Options(TypedDict, total=False):
    window: int | None
    scale: float | None
    causal: bool
    dropout_p: float
    softcap: float | None
    backend: str
    batch_invariant: bool


class _DenseOptions(_Options, total=False):
    key_mask: Tensor | None
    q_offset: int | Tensor | None


class _PackedOptions(_Options, total=False):
    max_seqlen_q: int | None
    max_seqlen_k: int | None


class _CacheOptions(TypedDict, total=False):
    k: Tensor | None
    v: Tensor | None
    block_table: Tensor | None
    ring: bool
    window: int | None
    scale: float | None
    key_mask: Tensor | None
    softcap: float | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    num_splits: int | None
    backend: str
    batch_invariant: bool
    cu_seqlens_q: Tensor | None
    out: Tensor | None


# fmt: off
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *,
              return_lse: Literal[False] = False, **options: Unpack[_DenseOptions]) -> Tensor: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *,
              return_lse: Literal[True], **options: Unpack[_DenseOptions]) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *,
              return_lse: bool, **options: Unpack[_DenseOptions]) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    key_mask: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with a sink for each head, over a sliding window or all earlier keys.

    For a query of head `h`, with `x_j = scale * q . k_j` over the keys `j` that it sees:

        lse = log(sum_j exp(x_j) + exp(sinks[h]))        out = sum_j exp(x_j - lse) * v_j

    A query that sees no key gives `out = 0` and `lse = sinks[h]`. Slots of k and v that no query sees may hold NaN.

    Args:
        q: `[B, Sq, Hq, D]`, with any strides. Head dims are multiples of 8 up to 256.
        k: `[B, Sk, Hkv, D]`, where `Hkv` divides `Hq`.
        v: `[B, Sk, Hkv, Dv]`.
        sinks: `[Hq]`, any float dtype, not multiplied by `scale`. `None` and `-inf` mean no sink.
        window: The query at slot `i` sees slot `j` if `0 <= i - j < window`. `None` sets no limit.
        scale: Defaults to `D ** -0.5`. GraniteSWA uses `1 / D`.
        causal: If false, the rule is `|i - j| < window`.
        key_mask: `[B, Sk]` bool, false for keys to hide. The window still counts their slots.
        q_offset: The slot of query row 0: an int, or an integer tensor on q's device, 0-d or `[B]`.
            Defaults to `Sk - Sq`.
        dropout_p: The chance of dropping each weight, applied whenever it is not 0. It leaves `lse` as it is.
        softcap: Replaces `x_j` by `softcap * tanh(x_j / softcap)`.
        return_lse: Also return `lse`.
        backend: `"auto"`, or the name of a backend, which then runs or raises with the reason.
        batch_invariant: Gives a token the same bits in any batch, padding, packing or chunk, here and in
            `attention_varlen` and `attention_with_kvcache`. It needs bfloat16 or float16, and no dropout.

    Returns:
        `out`, `[B, Sq, Hq, Dv]` in q's dtype, or `(out, lse)`. `lse` is `[B, Hq, Sq]` in float32 (float64 for float64
        inputs). Both are differentiable with respect to q, k, v and sinks.
    """
    offsets, offset = (q_offset, None) if isinstance(q_offset, Tensor) else (None, q_offset)
    arguments = q, k, v, sinks, key_mask, offsets, None, None, None, offset, *_reach(window, causal)
    results = attention_op.attend(Attention(*arguments, scale, dropout_p, softcap, backend, False, batch_invariant))
    return results if return_lse else results[0]


# fmt: off
@overload
def attention_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
                     sinks: Tensor | None = None, *,
                     return_lse: Literal[False] = False, **options: Unpack[_PackedOptions]) -> Tensor: ...
@overload
def attention_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
                     sinks: Tensor | None = None, *,
                     return_lse: Literal[True], **options: Unpack[_PackedOptions]) -> tuple[Tensor, Tensor]: ...
@overload
def attention_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
                     sinks: Tensor | None = None, *,
                     return_lse: bool, **options: Unpack[_PackedOptions]) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sinks: Tensor | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over sequences packed end to end. In each, the last query sits at the last key.

    Args:
        q: `[total_q, Hq, D]`.
        k: `[total_k, Hkv, D]`.
        v: `[total_k, Hkv, Dv]`.
        cu_seqlens_q: `[N + 1]`, int32 or int64, on q's device. Sequence `n` has the rows from entry `n` up to entry
            `n + 1`. Entries must not decrease, which is not checked, and are clamped to `[0, total_q]`. Rows in no
            sequence see no key.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q: Accepted and ignored: no kernel needs it.
        max_seqlen_k: Likewise.

    The other arguments are those of `attention`.

    Returns:
        `out`, `[total_q, Hq, Dv]`, or `(out, lse)` with `lse` of shape `[Hq, total_q]`.
    """
    packing = tensor("cu_seqlens_q", cu_seqlens_q), tensor("cu_seqlens_k", cu_seqlens_k)
    arguments = q, k, v, sinks, None, None, *packing, None, None, *_reach(window, causal)
    results = attention_op.attend(Attention(*arguments, scale, dropout_p, softcap, backend, False, batch_invariant))
    return results if return_lse else results[0]


# fmt: off
@overload
def attention_with_kvcache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int,
                           sinks: Tensor | None = None, *,
                           return_lse: Literal[False] = False, **options: Unpack[_CacheOptions]) -> Tensor: ...
@overload
def attention_with_kvcache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int,
                           sinks: Tensor | None = None, *,
                           return_lse: Literal[True], **options: Unpack[_CacheOptions]) -> tuple[Tensor, Tensor]: ...
@overload
def attention_with_kvcache(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int,
                           sinks: Tensor | None = None, *,
                           return_lse: bool, **options: Unpack[_CacheOptions]) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int,
    sinks: Tensor | None = None,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    ring: bool = False,
    window: int | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    cu_seqlens_q: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to a cache in place, and attends causally over it. The last query sits at the last token.

    It has no gradient.

    Args:
        q: `[B, Sq, Hq, D]`, or `[total_q, Hq, D]` with `cu_seqlens_q`.
        k_cache: `[B, slots, Hkv, D]`, or `[pages, page_size, Hkv, D]` with `block_table`. It has q's dtype, or
            `float8_e4m3fn`.
        v_cache: Likewise, with head dim `Dv`.
        cache_seqlens: Each sequence's tokens before this call: an int, or an integer tensor on q's device, 0-d or
            `[B]`. It is not modified. A length that is negative, or leaves no room for the new tokens, raises
            ValueError if it is on the host, and otherwise makes that sequence's results NaN.
        k: `[B, Sn, Hkv, D]`, the new tokens.
        v: `[B, Sn, Hkv, Dv]`.
        block_table: `[B, max_pages]`, int32 or int64. Slot `s` is in page `block_table[b, s // page_size]`. A negative
            page is neither seen nor written. A page past the cache's last is a fault, as a bad length is.
        ring: Token `t` lives in slot `t % slots`. It needs a `window` whose old tokens the ring can hold.
        key_mask: `[B, T]` bool, false for tokens to hide. It is indexed by token, not slot. Tokens from `T` on are
            visible.
        k_scale: An FP8 cache holds `k / k_scale`. A number, or a float32 tensor: 0-d, `[1]`, `[Hkv]` or `[B, Hkv]`.
            Defaults to 1.
        v_scale: Likewise.
        num_splits: How many blocks share each sequence's keys. By default the batch's keys are shared evenly.
            It does not make a sequence's bits independent of its batch: `batch_invariant` does, and excludes it.
        cu_seqlens_q: `[B + 1]`, int32 or int64, on q's device. Sequence `b` has the rows from entry `b` up to entry
            `b + 1` of q, k, v and the result, which then have no batch axis. `lse` is `[Hq, total_q]`. Rows in no
            sequence see no key. A sequence without rows is ignored, whatever its length and pages.
        out: Receives the result, and is returned. It may have any strides, and must not overlap an input.

    The other arguments and the results are those of `attention`.
    """
    lengths, length = (
        (cache_seqlens, None) if isinstance(cache_seqlens, Tensor) else (None, integer("cache_seqlens", cache_seqlens))
    )
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = _cache_scale("k_scale", k_scale, q), _cache_scale("v_scale", v_scale, q)
    tensors = q, k_cache, v_cache, lengths, sinks, k, v, block_table, key_mask, k_scale, v_scale
    options = scale, softcap, num_splits, backend, cu_seqlens_q, batch_invariant
    arguments = *tensors, length, ring, *_reach(window, True), *options
    results: tuple[Tensor, Tensor] = (
        kvcache.attend(KVCache(*arguments)) if out is None else (out, kvcache.attend(KVCacheOut(out, *arguments)))
    )
    return results if return_lse else results[0]


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Combines the results of the same queries over disjoint sets of keys, and counts the sink once.

    Args:
        outs: Each part's `out`, dense or packed, computed without sinks.
        lses: Each part's `lse`. Where it is `-inf`, that part's `out` is ignored.
        sinks: As in `attention`.

    Returns:
        The `(out, lse)` of attention over all the keys. Both are differentiable.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {type(parts).__name__}")
        require_tensors(**{f"{name}[{index}]": part for index, part in enumerate(parts)})
    if sinks is not None:
        require_tensors(sinks=sinks)
    results: tuple[Tensor, Tensor] = merge.merge_attention(outs, lses, sinks)
    return results


def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Rotary position embedding of q and k. Element `i` of a head is paired with element `i + D / 2`.

    Args:
        q: `[B, S, Hq, D]`, or packed `[S, Hq, D]`, with any strides.
        k: Likewise, with `Hkv` heads.
        cos: `[S, D / 2]`, `[1, S, D / 2]` or `[B, S, D / 2]`, any float dtype: the cosine of each pair's angle.
        sin: Likewise.
        backend: `"auto"`, `"eager"` or `"triton"`.

    Returns:
        The new q and k, contiguous, in their own dtype. They are differentiable with respect to q and k.
    """
    if getattr(cos, "ndim", None) == 2 == getattr(sin, "ndim", None):
        cos, sin = cos[None], sin[None]
    if getattr(q, "ndim", None) == 3 == getattr(k, "ndim", None):
        q, k = rope.rotate(Rope(q[None], k[None], cos, sin, False, backend))
        return q.squeeze(0), k.squeeze(0)
    return rope.rotate(Rope(q, k, cos, sin, False, backend))


def _cache_scale(name: str, value: Tensor | float | None, q: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return tensor("q", q).new_full((), value, dtype=torch.float32)


def _reach(window: int | None, causal: bool) -> tuple[int | None, int | None]:
    left = None
    if window is not None:
        window = window if type(window) is int else integer("window", window)
        if window < 1:
            raise ValueError(f"window counts the query's own key, so it must be at least 1, or None, got {window}")
        left = min(window - 1, UNBOUNDED)
    return left, 0 if causal is True or flag("causal", causal) else left
