"""`attention` under the signature and layout of `torch.nn.functional.scaled_dot_product_attention`."""

import torch
from torch import Tensor

from .api import attention
from .ops.values import flag, require_tensors, tensor

_LAYOUT = "The layout here is [batch, heads, tokens, head dim]"
_WAY_OUT = (
    "Give causality as is_causal=True, a sliding window as window=, and padding as a bool mask of shape [B, 1, 1, S]; "
    "they combine. Packed documents need attention_varlen, and any other mask needs torch's own function"
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    sinks: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """torch's function of this name, with sinks, a sliding window and a softcap. It copies no input of up to four axes.

    Args:
        query: `[B, Hq, L, D]`. As in torch, there may be more or fewer leading axes, and they broadcast.
        key: `[B, Hkv, S, D]`.
        value: `[B, Hkv, S, Dv]`.
        attn_mask: Bool, false for keys to hide, and the same for every head and query: `[B, 1, 1, S]` or `[S]`.
            Unlike in torch, it may be combined with `is_causal`.
        is_causal: Query `i` sees the keys up to `i`, also if `L` and `S` differ. `attention` aligns the ends instead.
        enable_gqa: Allows `Hkv` to be any divisor of `Hq`.
        window: Query `i` sees key `j` only if `abs(i - j) < window`.

    The other arguments are those of `attention`.

    Returns:
        `[B, Hq, L, Dv]`, a transposed view, so that `out.transpose(1, 2)` is contiguous.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)) or query.is_nested:
        require_tensors(query=query, key=key, value=value)
    q_shape, k_shape, v_shape, leading = query.shape, key.shape, value.shape, None
    if not (len(q_shape) == len(k_shape) == len(v_shape) == 4 and q_shape[0] == k_shape[0] == v_shape[0]):
        leading = _leading(query, key, value)
        query, key, value = (_four_axes(x, leading[:-1]) for x in (query, key, value))
        q_shape, k_shape = query.shape, key.shape
    if q_shape[1] < k_shape[1] or k_shape[1] != value.shape[1]:
        heads = max(k_shape[1], value.shape[1])
        query, key, value = (x.expand(-1, heads, -1, -1) if x.shape[1] == 1 else x for x in (query, key, value))
        q_shape, k_shape = query.shape, key.shape
    if k_shape[1:3] != value.shape[1:3]:
        raise ValueError(
            f"key and value must have the same heads and tokens, got {list(k_shape[1:3])} and "
            f"{list(value.shape[1:3])}. {_LAYOUT}"
        )
    if k_shape[1] != q_shape[1] and k_shape[1] != 1:
        divides = 0 < k_shape[1] < q_shape[1] and not q_shape[1] % k_shape[1]
        if not (divides and flag("enable_gqa", enable_gqa)):
            fault = "needs enable_gqa=True" if divides else "does not divide them"
            raise ValueError(f"query has {q_shape[1]} heads and key has {k_shape[1]}, which {fault}. {_LAYOUT}")
    if isinstance(sinks, Tensor) and sinks.shape != (q_shape[1],):
        raise ValueError(
            f"sinks must have shape [{q_shape[1]}], one for each query head, got {list(sinks.shape)}. {_LAYOUT}"
        )
    if attn_mask is not None:
        attn_mask = _key_mask(attn_mask, (*(leading or q_shape[:2])[:-1], *q_shape[1:3], k_shape[2]))
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        sinks,
        window=window,
        scale=scale,
        causal=flag("is_causal", is_causal),
        key_mask=attn_mask,
        q_offset=0 if is_causal or window is not None else None,
        dropout_p=dropout_p,
        softcap=softcap,
    ).transpose(1, 2)
    return out if leading is None else out.view(*leading, *out.shape[2:])


def _leading(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """The result's shape before its tokens."""
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2:
        raise ValueError(f"query, key and value must be [..., tokens, head dim], got shapes {list(map(list, shapes))}")
    if max(map(len, shapes)) == 2:
        return ()
    return *torch.broadcast_shapes(*(shape[:-3] for shape in shapes)), max((1, *x)[-3] for x in shapes)


def _four_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    rest = (1, *x.shape)[-3:]
    return x.expand(1, *batch, *rest).flatten(0, -4)


def _key_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """`[B, S]`, from a mask that broadcasts to the scores' shape."""
    if tensor("attn_mask", mask).dtype != torch.bool:
        raise TypeError(f"attn_mask must be bool, got {mask.dtype}. {_WAY_OUT}")
    if mask.ndim > len(scores) or any(n not in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)):
        raise ValueError(f"attn_mask has shape {list(mask.shape)}, which does not broadcast to {list(scores)}")
    if any(n > 1 and stride for n, stride in zip(mask.shape[-3:-1], mask.stride()[-3:-1], strict=True)):
        raise ValueError(f"attn_mask must be the same for every head and query, got {list(mask.shape)}. {_WAY_OUT}")
    shared = mask[(None,) * (3 - mask.ndim)][..., :1, :1, :] if mask.numel() else mask.new_ones(1, 1, 1)
    return _four_axes(shared.expand(*shared.shape[:-1], scores[-1]), scores[:-3])[:, 0, 0]
