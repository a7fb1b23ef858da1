"""Turns the cache op's arguments into a `CacheProblem`, or raises an error that names the argument and its values."""

import torch
from torch import Tensor

from ..backends.problem import FP8, MAX_SPLITS, MAX_TOKENS, CacheProblem, check_length, check_ring
from .arguments import KVCache, problem_from
from .checks import (
    FLOATS,
    INTEGERS,
    check_cu_seqlens_q,
    check_heads,
    check_invariant,
    check_keys,
    check_sinks,
    check_tensor,
    checked_scoring,
)


def checked_cache_problem(a: KVCache) -> CacheProblem:
    """`cache_seqlens` comes as `lengths` or as `length`. Reads no tensor's contents."""
    q, k_cache, device = a.q, a.k_cache, a.q.device
    packed = a.cu_seqlens_q is not None
    if packed and q.ndim != 3:
        raise ValueError(f"with cu_seqlens_q, q must be [tokens, heads, head dim], got shape {list(q.shape)}")
    check_heads("q", q, FLOATS, device, packed)
    check_keys(q, "k_cache", k_cache, "v_cache", a.v_cache, (q.dtype, FP8), False)
    batch, tokens = q.shape[0], q.shape[-3]
    if a.cu_seqlens_q is not None:
        check_cu_seqlens_q(a.cu_seqlens_q, device)
        batch = a.cu_seqlens_q.shape[0] - 1
    capacity = _capacity(k_cache, a.block_table, batch)
    new = _new_tokens(q, k_cache, a.v_cache, a.k, a.v)
    if packed:  # a sequence's own counts are on the device, so these are the least
        tokens, new = 1, int(a.k is not None)
    limit = MAX_TOKENS if a.ring else capacity
    if a.lengths is not None:
        check_tensor("cache_seqlens", a.lengths, INTEGERS, device, ((), (batch,)))
    else:
        check_length(a.length, new, limit)
    if a.ring:
        if a.left is None:
            raise ValueError("ring=True needs a window: the ring forgets older tokens")
        check_ring(a.left, tokens, new, capacity)
    if a.sinks is not None:
        check_sinks(a.sinks, q)
    if a.key_mask is not None:
        _check_rows("key_mask", a.key_mask, (torch.bool,), device, batch, "tokens")
    for name, factor in (("k_scale", a.k_scale), ("v_scale", a.v_scale)):
        if factor is not None:
            if k_cache.dtype != FP8:
                raise ValueError(f"{name} applies only to a {FP8} cache, and this one is {k_cache.dtype}")
            kv_heads = k_cache.shape[2]
            check_tensor(name, factor, (torch.float32,), device, ((), (1,), (kv_heads,), (batch, kv_heads)))
    if a.num_splits is not None and not 1 <= a.num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 1 to {MAX_SPLITS}, or None, got {a.num_splits}")
    if a.batch_invariant:
        check_invariant(q, num_splits=a.num_splits)
    sizes = {"length": a.length if a.lengths is None else 0, "capacity": capacity, "limit": limit}
    problem: CacheProblem = problem_from(CacheProblem, a, **sizes, **checked_scoring(a))
    return problem


def check_out(problem: CacheProblem, out: Tensor) -> None:
    q = problem.q
    check_tensor("out", out, (q.dtype,), q.device, ((*q.shape[:-1], problem.v_cache.shape[3]),))
    _check_writable("out", out)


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
    packed = q.ndim == 3
    check_heads("k", k, (q.dtype,), q.device, packed)
    new = (q if packed else k).shape[-3]
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, x, (q.dtype,), q.device, ((*q.shape[:-3], new, *cache.shape[2:]),))
        _check_writable(f"{name}_cache", cache)
    return new


def _check_writable(name: str, x: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view, whose elements share memory, so it cannot be written")


def _check_rows(
    name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device, batch: int, columns: str
) -> None:
    check_tensor(name, x, dtypes, device)
    if x.ndim != 2 or x.shape[0] != batch:
        raise ValueError(f"{name} must have shape [{batch}, {columns}], got {list(x.shape)}")
