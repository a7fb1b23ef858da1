"""A trial's call on a KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import oracle
from ...api import attention_with_kvcache
from ...backends.problem import FP8

# Between them they take every path through a decode kernel.
CACHE_LAYOUTS: list[dict[str, Any]] = [
    {"queries": 1, "ring": 128},
    {"queries": 16, "ring": 128},
    {"queries": 6, "ring": 128, "num_splits": 2},
    {"queries": 2, "paged": True, "num_splits": 1},
    {"queries": 2, "paged": True, "fp8": True, "num_splits": 3},
]


def prepare_cache(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    ring: int | None = None,
    paged: bool = False,
    fp8: bool = False,
    num_splits: int | None = None,
) -> tuple[Callable[[], None], Callable[[], None]]:
    """The call that appends the last of k and v, one for each query, and the check of its results and of the cache."""
    batch, tokens = k.shape[:2]
    length, slots = tokens - q.shape[1], ring or tokens
    k, v = (x.to(FP8).to(q.dtype) if fp8 else x for x in (k, v))

    def holding(x: Tensor, count: int) -> Tensor:
        cache = x.new_full((batch, slots, *x.shape[2:]), torch.nan)
        kept = torch.arange(max(count - slots, 0), count, device=x.device)
        cache[:, kept % slots] = x[:, kept]
        return (cache.flip(0) if paged else cache).to(FP8 if fp8 else x.dtype)

    caches, results = (holding(k, length), holding(v, length)), {}
    lengths = torch.full((batch,), length, device=q.device)
    options: dict[str, Any] = {"k": k[:, length:], "v": v[:, length:], "ring": bool(ring), "window": ring}
    options |= {"num_splits": num_splits, "backend": backend}
    if paged:
        options["block_table"] = torch.arange(batch, device=q.device).flip(0)[:, None]

    def call() -> None:
        results["out"], results["lse"] = attention_with_kvcache(q, *caches, lengths, sinks, return_lse=True, **options)

    def check() -> None:
        oracle.check(results, q, k, v, sinks, window=ring)
        if not all(cache.float().equal(holding(x, tokens).float()) for cache, x in zip(caches, (k, v), strict=True)):
            raise AssertionError("the cache does not hold the appended tokens")

    return call, check
