"""flash-attn 2.8's dense, packed and cached attention functions, with `learnable_sink` added."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..api import apply_rope
from ..ops import attention, kvcache
from ..ops.arguments import Attention, KVCache
from ..ops.checks import FLOATS, INTEGERS, check_cu_seqlens_q, check_heads, check_tensor
from ..ops.values import integer, number, require_tensors, tensor

WindowSize = Sequence[int | Tensor | None] | Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention over q `[B, Sq, Hq, D]` and k, v `[B, Sk, Hkv, D]`. Query `i` sits at key `i + Sk - Sq`.

    Args:
        window_size: How many keys a query sees to the left and to the right of its own. An entry that is None,
            negative or at least `Sk` sets no limit, and `causal` makes the right one 0.
        softcap: Applied if it is positive.
        alibi_slopes: Must be None.
        deterministic: Makes the gradients bitwise repeatable.
        return_attn_probs: Return `(out, lse, an empty tensor)`. It cannot be combined with dropout.
        learnable_sink: `[Hq]`, the `sinks` of `attention`.
        s_aux: The same, as vLLM's and transformers' builds of flash-attn call it.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, _sinks(learnable_sink, s_aux), None, None, None, *options)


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
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    learnable_sink: Tensor | None = None,
    s_aux: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed as for `attention_varlen`.

    Args:
        block_table: `[N, max_pages]`. k and v are then paged as for `attention_with_kvcache`, `cu_seqlens_k` gives only
            each sequence's length, and there is no gradient.
        seqused_k: `[N]`, how many of its keys each sequence uses. With `block_table`, `cu_seqlens_k` may then be None.
    """
    cu_q, cu_k, sinks = tensor("cu_seqlens_q", cu_seqlens_q), cu_seqlens_k, _sinks(learnable_sink, s_aux)
    if seqused_k is not None or block_table is not None:
        check_cu_seqlens_q(cu_q, cu_q.device)
        if seqused_k is not None:
            check_tensor("seqused_k", tensor("seqused_k", seqused_k), INTEGERS, cu_q.device, ((cu_q.shape[0] - 1,),))
        if seqused_k is None or block_table is None:
            check_tensor("cu_seqlens_k", tensor("cu_seqlens_k", cu_k), INTEGERS, cu_q.device, (cu_q.shape,))
    if block_table is not None:
        if dropout_p:
            raise NotImplementedError("granite_swa_kernels.flash_attn does not support dropout with block_table")
        if tensor("k", k).ndim != 4:
            raise ValueError(f"with block_table, k must be [pages, page size, heads, head dim], got {list(k.shape)}")
        scoring = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes, max_seqlen_k)
        tensors = q, k, v, cu_k.diff() if seqused_k is None else seqused_k, sinks, None, None, block_table
        out, lse = kvcache.attend(KVCache(*tensors, None, None, None, None, False, *scoring, None, "auto", cu_q))
        return (out, _marked(lse), out.new_empty(0)) if return_attn_probs else out
    if seqused_k is not None:  # the unused keys become sequences without queries
        ends = torch.minimum(cu_k[:-1] + F.relu(seqused_k.long()), cu_k[1:])
        cu_k = torch.cat([cu_k[:1], torch.stack([ends, cu_k[1:]], 1).flatten()])
        cu_q = cu_q.repeat_interleave(2)[1:]
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    longest = None if cu_q is cu_k else max_seqlen_k  # a tensor is read only where it can matter
    return _attend(q, k, v, sinks, cu_q, tensor("cu_seqlens_k", cu_k), longest, *options)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` on `[B, S, 3, H, D]`. The other arguments are those from its `dropout_p` on."""
    return flash_attn_func(*_unpacked("qkv", qkv, 5), *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` with k and v as `[B, Sk, 2, Hkv, D]`."""
    return flash_attn_func(q, *_unpacked("kv", kv, 5), *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` on `[total, 3, H, D]`."""
    q, k, v = _unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` with k and v as `[total_k, 2, Hkv, D]`."""
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, 4), *options, **keywords)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Any:
    """Appends k and v to the caches in place, and attends as `flash_attn_func` does. The result has no gradient.

    Args:
        rotary_cos: `[positions, rotary_dim / 2]`. With `rotary_sin`, rotates q and the new keys, from position
            `cache_seqlens`. With neither `causal` nor a window, every query is at that position.
        cache_seqlens: The tokens in the cache before this call. None means that it is full.
        cache_batch_idx: `[B]`, each sequence's row of the cache.
        cache_leftpad: `[B]`, the slots to hide at the start of each sequence. `cache_seqlens` counts them.
        num_splits: 0 chooses it.

    The other arguments are those of `flash_attn_func` and `attention_with_kvcache`.
    """
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if not isinstance(x, Tensor) or x.is_nested or x.ndim != 4:
            check_heads(name, tensor(name, x), (x.dtype,), x.device, False)
    batch, (rows, slots, _, _) = q.shape[0], k_cache.shape
    if block_table is not None:
        if tensor("block_table", block_table).ndim != 2:
            raise ValueError(f"block_table must be [batch, max_pages], got shape {list(block_table.shape)}")
        slots *= block_table.shape[1]
    if cache_seqlens is None and k is not None:
        raise ValueError("appending k and v needs cache_seqlens")
    left, right, scale, cap = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes, slots)
    if isinstance(cache_seqlens, Tensor):
        lengths, length = cache_seqlens, None
    else:
        lengths, length = None, slots if cache_seqlens is None else integer("cache_seqlens", cache_seqlens)

    with torch.set_grad_enabled(False):
        table, key_mask = block_table, None
        if cache_batch_idx is not None:
            table = _one_page_each(_index("cache_batch_idx", cache_batch_idx, q, block_table), rows)
        elif table is None and rows > batch:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        if cache_leftpad is not None:
            _index("cache_leftpad", cache_leftpad, q, block_table)
            check_heads("k_cache", k_cache, (k_cache.dtype,), q.device, False)
            key_mask = torch.arange(slots, device=q.device) >= cache_leftpad[:, None]
        if rotary_cos is not None or rotary_sin is not None:
            if rotary_cos is None or rotary_sin is None or k is None:
                raise ValueError("rotary_cos and rotary_sin must be given together, and with k and v")
            for name, x in (("q", q), ("k", k)):
                check_heads(name, tensor(name, x), FLOATS, q.device, False)
            _check_rotary(rotary_cos, rotary_sin, q, slots)
            start = torch.full((), length or 0, device=q.device) if lengths is None else lengths
            check_tensor("cache_seqlens", start, INTEGERS, q.device, ((), q.shape[:1]))
            local = right is not None or (left is not None and left < slots)  # a wider window counts as none
            q = _rotated(q, rotary_cos, rotary_sin, start, int(local), rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, start, 1, rotary_interleaved)
        tensors = q, k_cache, v_cache, lengths, _sinks(learnable_sink, s_aux), k, v, table, key_mask, None, None
        out, lse = kvcache.attend(KVCache(*tensors, length, False, left, right, scale, cap, num_splits or None, "auto"))
    return (out, _marked(lse)) if return_softmax_lse else out


def _index(name: str, index: Tensor, q: Tensor, block_table: Tensor | None) -> Tensor:
    check_tensor(name, tensor(name, index), INTEGERS, q.device, (q.shape[:1],))
    if block_table is not None:
        raise ValueError(f"{name} cannot be combined with block_table")
    return index


def _one_page_each(cache_batch_idx: Tensor, rows: int) -> Tensor:
    """A block table. There a negative entry would only hide the row, so it becomes one past the last."""
    table = cache_batch_idx.masked_fill(cache_batch_idx < 0, rows)[:, None]
    if type(table) is Tensor and table.is_cpu and not torch.compiler.is_compiling() and (table >= rows).any():
        raise ValueError(
            f"cache_batch_idx must be from 0 to {rows - 1}, the cache's rows, got {cache_batch_idx.tolist()}"
        )
    return table


def _check_rotary(cos: Tensor, sin: Tensor, q: Tensor, slots: int) -> None:
    require_tensors(rotary_cos=cos, rotary_sin=sin)
    check_tensor("rotary_cos", cos, FLOATS, q.device)
    if cos.ndim != 2 or len(cos) < slots or not 0 < 2 * cos.shape[1] <= q.shape[3]:
        raise ValueError(
            f"rotary_cos must have a row for each of the cache's {slots} slots, and at most {q.shape[3] // 2} columns, "
            f"got shape {list(cos.shape)}"
        )
    check_tensor("rotary_sin", sin, FLOATS, q.device, (cos.shape,))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    longest: int | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if not isinstance(q, Tensor) or not isinstance(k, Tensor) or q.is_nested or k.is_nested:
        require_tensors(q=q, k=k)
    if cu_k is None and k.ndim > 1:
        longest = k.shape[1]
    left, right, scale, cap = _scoring(scale, causal, window_size, softcap, alibi_slopes, longest)
    if return_attn_probs and dropout_p:
        raise NotImplementedError("granite_swa_kernels.flash_attn does not support return_attn_probs with dropout")

    dim = q.shape[-1] if q.ndim else 0
    if padding := -dim % 8:  # zeros add nothing to a score
        scale = dim**-0.5 if scale is None else scale
        q, k, v = (F.pad(tensor(name, x), (0, padding)) for name, x in (("q", q), ("k", k), ("v", v)))
    options = left, right, scale, dropout_p, cap, "auto", bool(deterministic)
    out, lse = attention.attend(Attention(q, k, v, sinks, None, None, cu_q, cu_k, None, None, *options))
    if padding:
        out = out[..., :-padding]
    return (out, _marked(lse), out.new_empty(0)) if return_attn_probs else out


def _unpacked(name: str, x: Tensor, dimensions: int) -> Any:
    """Views, which the kernels read in place. `name` has a letter for each."""
    if tensor(name, x).ndim != dimensions or x.shape[-3] != len(name):
        tokens = "batch, tokens" if dimensions == 5 else "tokens"
        raise ValueError(f"{name} must be [{tokens}, {len(name)}, heads, head dim], got shape {list(x.shape)}")
    return x.unbind(-3)


def _sinks(learnable_sink: Tensor | None, s_aux: Tensor | None) -> Tensor | None:
    if s_aux is not None and learnable_sink is not None:
        raise ValueError("learnable_sink and s_aux are two names for the sinks: pass one")
    return learnable_sink if s_aux is None else s_aux


def _marked(lse: Tensor) -> Tensor:
    """flash-attn marks an empty row with +inf."""
    return lse.masked_fill(lse.isneginf(), math.inf)


def _scoring(
    scale: float | None, causal: bool, window_size: WindowSize, softcap: float, alibi_slopes: None, keys: Any
) -> tuple[int | None, int | None, float | None, float | None]:
    """The reach to the left and right, the scale and the softcap, as the ops take them."""
    if alibi_slopes is not None:
        raise NotImplementedError("granite_swa_kernels.flash_attn does not support alibi_slopes")
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = _side(sides[0]), _side(sides[1])
    if causal:
        right = 0
    elif right and keys is not None and _covers(right, keys):  # it matters with more queries than keys
        right = None
    scale = scale if scale is None or type(scale) is float else number("softmax_scale", scale)
    return left, right, scale, None if number("softcap", softcap) <= 0 else softcap


def _covers(side: int, keys: Any) -> bool:
    """A traced graph cannot branch on a length that it computes itself."""
    if not torch.compiler.is_compiling():
        return bool(0 < keys <= side)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, unless the compiler has

    return not isinstance(keys, Tensor) and guard_or_false(keys > 0) and guard_or_false(keys <= side)


def _side(side: Any) -> int | None:
    if side is not None and type(side) is not int:
        side = integer("window_size", side.item() if isinstance(side, Tensor) and side.ndim == 0 else side)
    return None if side is None or side < 0 else side


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, start: Tensor, step: int, interleaved: bool) -> Tensor:
    """Token `i` of `x` is at position `start + i * step`. Dims beyond the tables' stay as they are."""
    dim = 2 * cos.shape[1]
    positions = (start[..., None] + step * torch.arange(x.shape[1], device=x.device)).clamp(0, len(cos) - 1)
    positions = positions.expand(x.shape[:2])
    part = x[..., :dim].unflatten(-1, (-1, 2)).mT.flatten(-2) if interleaved else x[..., :dim]
    part, _ = apply_rope(part, part[:, :, :0], cos[positions], sin[positions])
    part = part.unflatten(-1, (2, -1)).mT.flatten(-2) if interleaved else part
    return part if dim == x.shape[3] else torch.cat([part, x[..., dim:]], -1)
