"""Random calls that `tune` and `check` run and hold to the oracle."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import oracle
from ..api import attention_with_kvcache
from ..backends.problem import FP8

WINDOW = 128
Results = dict[str, Tensor]  # by the oracle's names
_FP8_SCALES = {"k": 2**-5, "v": 2**-4}  # powers of two, so that the oracle can be given just what the cache holds


class Layer(NamedTuple):
    """The defaults are granite-swash-2b's."""

    where: str  # the type of device
    heads: int = 20
    kv_heads: int = 4
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> list[Tensor]:
        """q, k, v, sinks and dout, for shapes `(batch, tokens)` or `(tokens,)`. A sink weighs as much as many keys."""
        shapes = (*queries, self.heads), (*keys, self.kv_heads), (*keys, self.kv_heads), (*queries, self.heads)
        q, k, v, dout = (torch.randn(*shape, self.dim, dtype=self.dtype, device=self.where) for shape in shapes)
        return [q, k, v, 2 + 2 * torch.randn(self.heads, device=self.where), dout]


def padding(batch: int, keys: int, where: str) -> Tensor:
    """A `key_mask` with left padding, and with holes in its first row."""
    key_mask = torch.arange(keys, device=where).expand(batch, keys) >= keys // 5
    key_mask[0, 1::3] = False
    return key_mask


def cumulative(lengths: Sequence[int], where: str) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=where)


class CacheCall:
    """Sequence `b` has `lengths[b]` tokens, of which the call appends the last `queries[b]` and attends from them.

    Unequal counts of queries are packed. Pages are shuffled, and slots that hold no token hold NaN.
    """

    def __init__(
        self,
        layer: Layer,
        lengths: Sequence[int],
        queries: Sequence[int],
        *,
        window: int | None = None,
        ring: bool = False,
        page_size: int | None = None,
        fp8: bool = False,
        **options: Any,
    ) -> None:
        where, batch = layer.where, len(lengths)
        self.window, self._options = window, options | {"window": window, "ring": ring}
        self.cu_q, self.cu_k = cumulative(queries, where), cumulative(lengths, where)
        self.q, self.k, self.v, self.sinks, _ = layer.inputs((sum(queries),), (sum(lengths),))

        slots = window if ring and window else max(lengths)
        page = page_size or slots
        pages = -(-slots // page)
        table = (torch.randperm if page_size else torch.arange)(batch * pages, device=where).view(batch, pages)
        ends = self.cu_k.diff().long()
        cached = ends - self.cu_q.diff()
        sequence = torch.repeat_interleave(ends)
        token = torch.arange(len(sequence), device=where) - self.cu_k[sequence]
        place = table[sequence, token % slots // page] * page + token % slots % page

        def holding(x: Tensor, counts: Tensor) -> Tensor:
            kept = (token < counts[sequence]) & (token >= counts[sequence] - slots)
            cache = x.new_full((batch * pages * page, *x.shape[1:]), torch.nan)
            cache[place[kept]] = x[kept]
            return cache.unflatten(0, (-1, page)).to(FP8 if fp8 else x.dtype)

        def batched(x: Tensor) -> Tensor:
            return x if "cu_seqlens_q" in self.arguments else x.unflatten(0, (batch, -1))

        self.arguments = {"cu_seqlens_q": self.cu_q} if len(set(queries)) > 1 else {}
        self.arguments |= {"q": batched(self.q), "cache_seqlens": cached.int(), "sinks": self.sinks}
        if page_size:
            self.arguments["block_table"] = table.int()
        self.before, self._after = {}, {}
        for name, x in (("k", self.k), ("v", self.v)):
            stored = x
            if fp8:
                stored = (x / _FP8_SCALES[name]).to(FP8).to(x.dtype)
                x.copy_(stored * _FP8_SCALES[name])
                self.arguments[f"{name}_scale"] = torch.tensor(_FP8_SCALES[name], device=where)
            cache = f"{name}_cache"
            self.before[cache], self._after[cache] = holding(stored, cached), holding(stored, ends)
            self.arguments |= {name: batched(x[token >= cached[sequence]]), cache: self.before[cache].clone()}

    def attend(self) -> tuple[Tensor, Tensor]:
        """The call alone."""
        return attention_with_kvcache(return_lse=True, **self.arguments, **self._options)  # type: ignore[arg-type]

    def run(self) -> Results:
        """The call on the caches as they first were. The results are packed, and include the caches."""
        caches = {name: self.arguments[name].copy_(before) for name, before in self.before.items()}
        out, lse = self.attend()
        if out.ndim == 4:
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        return {"out": out, "lse": lse} | caches

    def check(self, results: Results) -> None:
        attended = {name: results[name] for name in ("out", "lse")}
        packing = {"cu_seqlens_q": self.cu_q, "cu_seqlens_k": self.cu_k}
        oracle.check(attended, self.q, self.k, self.v, self.sinks, window=self.window, **packing)
        if not all(same_bits(results[name], after) for name, after in self._after.items()):
            raise AssertionError("the cache does not hold the appended tokens, or has changed elsewhere")


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.contiguous().view(torch.uint8).equal(b.contiguous().view(torch.uint8))
