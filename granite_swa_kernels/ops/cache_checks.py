"""Turns the cache op's arguments into a `CacheProblem`, or raises an error that names the argument and its values."""

from typing import cast

import torch
from torch import Tensor

from ..backends.problem import FP8, MAX_SPLITS, MAX_TOKENS, CacheProblem
from .checks import FLOATS, INTEGERS, check_heads, check_keys, check_sinks, check_tensor, checked_reach, checked_scale


def checked_cache_problem(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    sinks: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    block_table: Tensor | None,
    key_mask: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    length: int | None,
    ring: bool,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
    num_splits: int | None,
) -> CacheProblem:
    """`cache_seqlens` comes as `lengths` or as `length`. Reads no tensor's contents."""
    device = q.device
    check_heads("q", q, FLOATS, device, False)
    check_keys(q, "k_cache", k_cache, "v_cache", v_cache, (q.dtype, FP8), False)
    batch, tokens, heads, _ = q.shape
    capacity = _capacity(k_cache, block_table, batch)
    new = _new_tokens(q, k_cache, v_cache, k, v)
    limit = MAX_TOKENS if ring else capacity
    if lengths is not None:
        check_tensor("cache_seqlens", lengths, INTEGERS, device, ((), (batch,)))
    elif length is None or length < 0 or length + new > limit:
        raise ValueError(f"cache_seqlens must be from 0 to {limit}, less the {new} new tokens, got {length}")
    if ring:
        if left is None:
            raise ValueError("ring=True needs a window: the ring forgets older tokens")
        if capacity < left + tokens - new:
            raise ValueError(
                f"with window={left + 1}, {tokens} queries and {new} new tokens, "
                f"a ring needs {left + tokens - new} slots, and this one has {capacity}"
            )
    if sinks is not None:
        check_sinks(sinks, heads, device)
    if key_mask is not None:
        _check_rows("key_mask", key_mask, (torch.bool,), device, batch, "tokens")
    for name, factor in (("k_scale", k_scale), ("v_scale", v_scale)):
        if factor is not None:
            if k_cache.dtype != FP8:
                raise ValueError(f"{name} applies only to a {FP8} cache, and this one is {k_cache.dtype}")
            kv_heads = k_cache.shape[2]
            check_tensor(name, factor, (torch.float32,), device, ((), (1,), (kv_heads,), (batch, kv_heads)))
    if num_splits is not None and not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 1 to {MAX_SPLITS}, or None, got {num_splits}")
    return CacheProblem(
        q,
        k_cache,
        v_cache,
        cast(int, length) if lengths is None else lengths,
        sinks,
        k,
        v,
        block_table,
        key_mask,
        k_scale,
        v_scale,
        capacity,
        limit,
        checked_reach("left", left),
        checked_reach("right", right),
        checked_scale(q, scale, softcap),
        softcap,
        num_splits,
    )


def _capacity(k_cache: Tensor, block_table: Tensor | None, batch: int) -> int:
    pages, capacity = k_cache.shape[:2]
    if block_table is not None:
        _check_rows("block_table", block_table, INTEGERS, k_cache.device, batch, "max_pages")
        capacity *= block_table.shape[1]
        if pages == 0:
            raise ValueError("a paged cache must have at least one page")
    elif pages != batch:
        raise ValueError(f"without a block_table, k_cache must have q's batch size {batch}, got {pages}")
    if not 0 < capacity <= MAX_TOKENS:
        raise ValueError(f"a cache must have from 1 to {MAX_TOKENS} slots for each sequence, got {capacity}")
    return capacity


def _new_tokens(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> int:
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    check_heads("k", k, (q.dtype,), q.device, False)
    new = k.shape[1]
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = cache.shape
        check_tensor(name, x, (q.dtype,), q.device, ((q.shape[0], new, shape[2], shape[3]),))
        if any(stride == 0 and size > 1 for size, stride in zip(shape, cache.stride(), strict=True)):
            raise ValueError(f"{name}_cache is an expanded view, whose elements share memory, so it cannot be written")
    return new


def _check_rows(
    name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device, batch: int, columns: str
) -> None:
    check_tensor(name, x, dtypes, device)
    if x.ndim != 2 or x.shape[0] != batch:
        raise ValueError(f"{name} must have shape [{batch}, {columns}], got {list(x.shape)}")
