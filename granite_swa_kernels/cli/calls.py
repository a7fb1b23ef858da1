"""Random calls that `tune` and `check` run and hold to the oracle."""

import functools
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


def check_by_head(results: Results, *inputs: Tensor, **options: Any) -> None:
    """`oracle.check`, one key head at a time, which keeps its memory small. `dout` may follow q, k, v and sinks."""
    count = inputs[1].shape[-2]
    for head in range(count):
        cut = [x.chunk(count, -2 if x.ndim > 1 else 0)[head] for x in (*inputs, *results.values())]
        q, k, v, sinks, *dout = cut[: len(inputs)]
        own = dict(zip(results, cut[len(inputs) :], strict=True))
        oracle.check(own, q, k, v, sinks, dout=dout[0] if dout else None, **options)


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
        self._options: dict[str, Any] = options | {"window": window, "ring": ring}
        self.cu_q, self.cu_k = cumulative(queries, where), cumulative(lengths, where)
        self.q, self.k, self.v, self.sinks, _ = layer.inputs((sum(queries),), (sum(lengths),))

        self._slots = slots = window if ring and window else max(lengths)
        page = page_size or slots
        pages = -(-slots // page)
        table = (torch.randperm if page_size else torch.arange)(batch * pages, device=where).view(batch, pages)
        self._shape, self._dtype = (batch * pages, page, layer.kv_heads, layer.dim), FP8 if fp8 else layer.dtype
        self._lengths = self.cu_k.diff()
        self._sequence = sequence = torch.repeat_interleave(self._lengths)  # of each row of k and v
        self._token = token = torch.arange(len(sequence), device=where) - self.cu_k[sequence]
        self._place = table[sequence, token % slots // page] * page + token % slots % page

        cached = self._lengths - self.cu_q.diff()
        self.arguments: dict[str, Any] = {"cache_seqlens": cached, "sinks": self.sinks}
        if page_size:
            self.arguments["block_table"] = table.int()
        if fp8:
            for name, x in (("k", self.k), ("v", self.v)):
                x.copy_((x / _FP8_SCALES[name]).to(FP8)).mul_(_FP8_SCALES[name])
                self.arguments[f"{name}_scale"] = torch.tensor(_FP8_SCALES[name], device=where)
        new = token >= cached[sequence]
        rows = {"q": self.q, "k": self.k[new], "v": self.v[new]}
        if len(set(queries)) > 1:
            self.arguments |= rows | {"cu_seqlens_q": self.cu_q}
        else:
            self.arguments |= {name: x.unflatten(0, (batch, -1)) for name, x in rows.items()}
        self.arguments |= self._holding(cached)

    @functools.cached_property
    def before(self) -> dict[str, Tensor]:
        """The caches before the call."""
        return self._holding(self.arguments["cache_seqlens"])

    def attend(self) -> tuple[Tensor, Tensor]:
        """The call alone."""
        out, lse = attention_with_kvcache(**self.arguments, **self._options, return_lse=True)
        return out, lse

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
        check_by_head(attended, self.q, self.k, self.v, self.sinks, window=self._options["window"], **packing)
        if not all(same_bits(results[name], after) for name, after in self._holding(self._lengths).items()):
            raise AssertionError("the cache does not hold the appended tokens, or has changed elsewhere")

    def _holding(self, counts: Tensor) -> dict[str, Tensor]:
        """Caches to which each sequence has appended so many tokens."""
        age = counts[self._sequence] - self._token
        kept, caches = (age > 0) & (age <= self._slots), {}
        for name, x in (("k", self.k), ("v", self.v)):
            cache = x.new_full(self._shape, torch.nan)
            cache.flatten(0, 1)[self._place[kept]] = x[kept]
            caches[f"{name}_cache"] = cache.div_(_FP8_SCALES[name]).to(FP8) if self._dtype == FP8 else cache
        return caches


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.contiguous().view(torch.uint8).equal(b.contiguous().view(torch.uint8))
