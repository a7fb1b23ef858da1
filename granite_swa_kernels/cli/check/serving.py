"""The parts that run on a KV cache."""

import random
from typing import Any

import torch

from ...api import attention, attention_varlen
from ..calls import WINDOW, CacheCall, Results, same_bits
from .size import Size
from .verify import verify, watch

_CROWD = 300


def decode(
    size: Size, *, queries: int = 1, alone: bool = False, layer: dict[str, Any] | None = None, **cache: Any
) -> None:
    lengths = [8 * size.length] if alone else _ragged(size, queries)
    call = CacheCall(size.layer(**layer or {}), lengths, [queries] * len(lengths), **cache)
    verify(call.run, call.check, size.repeats)


def prefill(size: Size, dim: int = 128, **cache: Any) -> None:
    call = _mixed(size, dim, **cache)
    verify(call.run, call.check, size.repeats)


def crowd(size: Size) -> None:
    """A packed step of so many requests that one more kernel helps each block to find its own."""
    lengths = [random.randint(2, 20 if size.quick else 200) for _ in range(_CROWD)]
    call = CacheCall(size.layer(), lengths, [2] + [1] * (_CROWD - 1), window=WINDOW, page_size=16)
    verify(call.run, call.check, size.repeats)


def graph(size: Size) -> str | None:
    """A decode step is captured, and then replayed on other values, lengths and pages."""
    if size.where != "cuda":
        return "skipped: it needs a GPU"
    lengths = _ragged(size, 1)
    captured, other = (CacheCall(size.layer(), x, [1] * len(x), page_size=16) for x in (lengths, lengths[::-1]))
    if any(use.backend == "eager" for use in watch(captured.run)[1]):
        return "skipped: the eager backend cannot be captured"
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        results = captured.run()
    for ours, theirs in ((captured.arguments, other.arguments), (captured.before, other.before)):
        for name, x in ours.items():
            x.copy_(theirs[name])

    def replay() -> Results:
        recorded.replay()
        return dict(results)

    verify(replay, other.check, size.repeats)
    return None


def invariant(size: Size, window: int | None) -> None:
    """With `batch_invariant=True`, a serving step must give its tokens the bits that a training pass gives them."""
    options: dict[str, Any] = {"window": window, "batch_invariant": True}
    lengths = _ragged(size, 1)
    cache: dict[str, Any] = {"ring": True} if window else {"page_size": 16}
    steps = {
        "a step with prefill chunks": _mixed(size, **options),
        "a decode step": CacheCall(size.layer(), lengths, [1] * len(lengths), **cache, **options),
    }
    for step, call in steps.items():
        verify(call.run, call.check, size.repeats)
        served = call.run()
        # Any queries will do for the earlier tokens.
        q = torch.randn(len(call.k), *call.q.shape[1:], dtype=call.q.dtype, device=call.q.device)
        shifts = (call.cu_k - call.cu_q)[1:].repeat_interleave(call.cu_q.diff())
        rows = torch.arange(len(call.q), device=q.device) + shifts
        q[rows] = call.q
        out, lse = attention_varlen(q, call.k, call.v, call.cu_k, call.cu_k, call.sinks, return_lse=True, **options)
        if not (same_bits(served["out"], out[rows]) and same_bits(served["lse"], lse[:, rows])):
            raise AssertionError(f"{step} and a packed pass over the whole sequences give different bits")

    first, pad = slice(lengths[0]), 37
    q, k, v = (x[None, first].requires_grad_() for x in (q, call.k, call.v))
    alone = attention(q, k, v, call.sinks, **options)
    q, k, v = (torch.nn.functional.pad(x.detach(), (0, 0, 0, 0, pad, 0)) for x in (q, k, v))
    key_mask = torch.arange(k.shape[1], device=k.device)[None] >= pad
    padded = attention(q, k, v, call.sinks, key_mask=key_mask, **options)
    for way, found in (("alone", alone[0].detach()), ("padded", padded[0, pad:])):
        if not same_bits(found, out[first]):
            raise AssertionError(f"a sequence gets different bits {way} and packed")


def _ragged(size: Size, least: int) -> list[int]:
    """One long sequence, which must be split, then one with nothing cached, and enough others to fill the GPU."""
    others = [random.randint(least, 2 * size.length) for _ in range(0 if size.quick else size.processors // 4)]
    return [max(1111, 2 * size.length), least, *others, size.length]


def _mixed(size: Size, dim: int = 128, **options: Any) -> CacheCall:
    """A server's step on pages: the end of one prompt, the whole of another, a draft, and decodes."""
    chunk = max(size.length, 4 * size.processors)  # a shorter one is left to the decode kernel
    others = _ragged(size, 4)
    lengths, queries = [chunk + 150, *others], [chunk, 1, 4, *[1] * (len(others) - 3), others[-1]]
    return CacheCall(size.layer(dim), lengths, queries, page_size=16, **options)
