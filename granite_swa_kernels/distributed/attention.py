"""The public function, and the checks that it makes before any key is sent."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..api import _reach
from ..backends import dispatch
from ..ops import attention as ops
from ..ops.arguments import Attention
from ..ops.checks import check_tensor, checked_problem
from ..ops.values import number, require_tensors
from .agreement import Claims, agreement, checked_group, checksum
from .call import Call
from .exchange import connect
from .full import full_attention
from .sharding import Sharding
from .window import window_attention


@torch.compiler.disable
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    group: dist.ProcessGroup | None = None,
    sharding: Sharding | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    backend: str = "auto",
    check: bool = True,
) -> Tensor:
    """Causal `attention` over a sequence that is spread over `group`. Every rank must run it, and its backward pass.

    Args:
        q: `[B, tokens, Hq, D]`: this rank's tokens. Ranks may hold different numbers of them, or none.
        k: `[B, tokens, Hkv, D]`, of the same tokens.
        v: `[B, tokens, Hkv, Dv]`.
        sinks: `[Hq]`, the same on every rank. Its gradient is this rank's share: the shares add up to the whole.
        group: Defaults to all ranks.
        sharding: Which tokens each rank holds, and the documents if they are packed; then `B` is 1. By default, rank 0
            holds the first tokens, rank 1 the next, and so on.
        key_mask: `[B, S]` bool, of the whole sequence, false for keys to hide. Not for packed documents.
        check: Whether the ranks first compare their shapes and options, so that a fault is an error on all of them.
            Under NCCL that waits for the GPU. False needs a `sharding`, and ranks that disagree may then hang.

    The other arguments are those of `attention`.

    Returns:
        `out` for this rank's tokens, `[B, tokens, Hq, Dv]`.
    """
    group = checked_group(group)
    arguments = q, k, v, sinks, window, group, sharding, key_mask, scale, dropout_p, softcap, backend
    if check:
        with agreement(group) as claims:
            qkv, left, options = _checked(*arguments)
            _claim(claims, qkv, sinks, sharding, key_mask, window, options)
        sharding = sharding or Sharding.contiguous(claims.lengths)
    elif sharding is None:
        raise ValueError("check=False needs a sharding: without the check, no rank learns the others' lengths")
    else:
        qkv, left, options = _checked(*arguments)
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (torch.bool,), q.device, ((q.shape[0], sharding.tokens),))

    connect(group, q.device)
    call = Call(group, sharding, key_mask, *options)
    q, k, v = qkv
    if left is None or left + 1 >= sharding.tokens:
        return full_attention(q, k, v, sinks, call)
    return window_attention(q, k, v, sinks, left, call)


def _checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    window: int | None,
    group: dist.ProcessGroup,
    sharding: Sharding | None,
    key_mask: Tensor | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    backend: str,
) -> tuple[list[Tensor], int | None, tuple[float | None, float, float | None, str]]:
    """What one rank can check alone. Returns q, k and v as autocast leaves them, the reach, and the ops' options."""
    require_tensors(q=q, k=k, v=v, **{n: x for n, x in (("sinks", sinks), ("key_mask", key_mask)) if x is not None})
    qkv = [q, k, v]
    if torch.is_autocast_enabled(q.device.type):
        qkv = ops.autocast_inputs(qkv)
    left = _reach(window, True)[0]
    scale, softcap = (None if x is None else number(n, x) for n, x in (("scale", scale), ("softcap", softcap)))
    dropout_p = number("dropout_p", dropout_p)
    seed = q.new_empty((), dtype=torch.int64) if dropout_p else None
    options = scale, dropout_p, softcap, backend
    arguments = Attention(qkv[0], qkv[1], qkv[2], sinks, None, None, None, None, seed, None, left, 0, *options)
    dispatch.choose("forward", checked_problem(arguments), backend)
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"q and k must hold the same tokens, got {q.shape[1]} and {k.shape[1]} of them")
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (torch.bool,), q.device)
    if sharding is not None:
        _check_sharding(sharding, group, q, key_mask)
    return qkv, left, options


def _check_sharding(sharding: Sharding, group: dist.ProcessGroup, q: Tensor, key_mask: Tensor | None) -> None:
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a Sharding, got {type(sharding).__name__}")
    if len(sharding.chunks) != group.size():
        raise ValueError(f"the sharding is for {len(sharding.chunks)} ranks, but the group has {group.size()}")
    if q.shape[1] != (length := sharding.length(group.rank())):
        raise ValueError(f"the sharding gives rank {group.rank()} {length} tokens, but its q has {q.shape[1]}")
    if sharding.packed and q.shape[0] != 1:
        raise ValueError(f"packed documents lie end to end in a batch of 1, but q has shape {list(q.shape)}")
    if sharding.packed and key_mask is not None:
        raise ValueError("key_mask does not apply to packed documents")


def _claim(
    claims: Claims,
    qkv: list[Tensor],
    sinks: Tensor | None,
    sharding: Sharding | None,
    key_mask: Tensor | None,
    window: int | None,
    options: tuple[Any, ...],
) -> None:
    q = qkv[0]
    inputs = {name: x for name, x in zip(("q", "k", "v", "sinks"), (*qkv, sinks), strict=True) if x is not None}
    claims.tokens = q.shape[1]
    claims.shared = {
        **{
            f"{n}'s shape": f"[{x.shape[0]}, tokens, {x.shape[2]}, {x.shape[3]}]"
            for n, x in zip("qkv", qkv, strict=True)
        },
        "the dtype and device": f"{q.dtype} on {q.device.type}",
        "whether there are sinks": str(sinks is not None),
        # A rank that needs no gradient would be missing from the backward pass.
        "what needs a gradient": str([n for n, x in inputs.items() if x.requires_grad and torch.is_grad_enabled()]),
        "the sharding": "None" if sharding is None else checksum(repr(sharding).encode()),
        "key_mask's shape": str(None if key_mask is None else list(key_mask.shape)),
        "key_mask's values": _values(key_mask),
        "the sinks' values": _values(sinks),
        "window": str(window),
        **{name: str(x) for name, x in zip(("scale", "dropout_p", "softcap"), options, strict=False)},
    }


def _values(x: Tensor | None) -> str:
    if x is None:
        return "None"
    data = bytearray(x.nbytes)
    if data:
        torch.frombuffer(data, dtype=x.dtype).copy_(x.detach().flatten())
    return checksum(bytes(data))
