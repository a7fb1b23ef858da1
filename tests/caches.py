"""Lays token histories out in a KV cache, runs `attention_with_kvcache` on it, and checks results and cache."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from granite_swa_kernels import attention_with_kvcache, oracle
from tests.support import poisoned_allocations, skip_if_refused

FP8 = torch.float8_e4m3fn


@dataclasses.dataclass
class CacheCall:
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    lengths: torch.Tensor
    sinks: torch.Tensor | None
    options: dict
    histories: list  # each sequence's (k, v) after the call, as attention should see them
    after: list  # what the two caches should then hold

    @property
    def inputs(self):
        return self.q, self.k_cache, self.v_cache, self.lengths, self.sinks

    def run(self, backend, function=attention_with_kvcache, **options):
        with skip_if_refused(backend), poisoned_allocations():
            return function(*self.inputs, return_lse=True, backend=backend, **self.options | options)

    def check(self, out, lse):
        """The sequences are measured together: one decoded row alone is too small a sample."""
        shared = {name: self.options[name] for name in ("window", "scale", "softcap") if name in self.options}
        ends = torch.tensor([len(k) for k, _ in self.histories], device=out.device)
        k, v = (pad_sequence(x, batch_first=True) for x in zip(*self.histories, strict=True))
        key_mask = ~k.isnan().any((2, 3))  # a test marks the tokens of a missing page so
        if (given := self.options.get("key_mask")) is not None:
            key_mask[:, : given.shape[1]] &= given[:, : k.shape[1]]
        if (cu := self.options.get("cu_seqlens_q")) is None:
            shared |= {"key_mask": key_mask, "q_offset": ends - self.q.shape[1]}
        else:  # hidden tokens are left out, so they must precede every query of a full layer
            key_mask &= torch.arange(k.shape[1], device=out.device) < ends[:, None]
            k, v = k[key_mask], v[key_mask]
            shared |= {"cu_seqlens_q": cu, "cu_seqlens_k": F.pad(key_mask.sum(1).cumsum(0), (1, 0))}
        oracle.check({"out": out, "lse": lse}, self.q, k, v, self.sinks, **shared)
        for cache, expected in zip((self.k_cache, self.v_cache), self.after, strict=True):
            assert torch.equal(bits(cache), bits(expected))

    def verify(self, backend, **options):
        results = self.run(backend, **options)
        self.check(*results)
        return results


def bits(x):
    return x.contiguous().view(torch.uint8)


def cache_call(
    device,
    dtype,
    lengths,
    queries=1,
    new=None,
    *,
    slots=None,
    page_size=None,
    fp8=False,
    heads=(10, 2),
    dim=128,
    v_dim=None,
    padding=(0, 0),
    **options,
):
    """`new` tokens, by default one for each query, follow `lengths`. Slots that no query may see hold NaN.

    A list of `queries` packs them, with `padding` rows in no sequence before and after.
    """
    batch, packed = len(lengths), isinstance(queries, list)
    counts = queries if packed else [queries] * batch
    ends = [length + (count if new is None else new) for length, count in zip(lengths, counts, strict=True)]
    slots = slots or max(ends) + 3

    def joined(parts):
        return F.pad(torch.cat(parts), (0, 0, 0, 0, *padding), value=math.nan) if packed else torch.stack(parts)

    if packed:
        options["cu_seqlens_q"] = torch.tensor([padding[0], *counts]).cumsum(0).int()
    page_count = -(-slots // (page_size or slots))
    slots = page_count * (page_size or slots)
    table = torch.arange(batch)[:, None]
    if page_size:
        table = torch.randperm(batch * page_count + 2)[2:].view(batch, page_count)
        options["block_table"] = table.int()
    shape = (batch * page_count + 2 if page_size else batch, page_size or slots, heads[1])

    def lay_out(cache, row, tokens, x):
        slot = tokens[-slots:] % slots
        cache[table[row, slot // shape[1]], slot % shape[1]] = x[tokens[-slots:]]

    caches, after, histories = [], [], []
    for name, size in (("k", dim), ("v", v_dim or dim)):
        x = torch.randn(batch, max(ends), heads[1], size).to(dtype)
        stored = seen = x
        if fp8:
            options[f"{name}_scale"] = scale = 0.01 + 0.03 * torch.rand(batch, heads[1])
            stored = (x.float() / scale[:, None, :, None]).clamp(-448, 448).to(FP8)
            seen = stored.double() * scale[:, None, :, None]
        cache = torch.full((*shape, size), math.nan).to(stored.dtype)
        for row, length in enumerate(lengths):
            tokens = torch.arange(length)
            tokens = tokens[tokens > ends[row] - counts[row] - (options.get("window") or math.inf)]
            if "key_mask" in options:
                tokens = tokens[~torch.isin(tokens, (~options["key_mask"][row]).nonzero())]
            lay_out(cache, row, tokens, stored[row])
        caches.append(cache.to(device, copy=True))
        for row, length in enumerate(lengths):
            lay_out(cache, row, torch.arange(length, ends[row]), stored[row])
        after.append(cache.to(device))
        histories.append([seen[row, :end].to(device) for row, end in enumerate(ends)])
        if new != 0:
            options[name] = joined([x[row, length : ends[row]] for row, length in enumerate(lengths)])
    return CacheCall(
        joined([torch.randn(count, heads[0], dim) for count in counts]).nan_to_num().to(device, dtype),
        *caches,
        torch.tensor(lengths, dtype=torch.int32, device=device),
        2 + 2 * torch.randn(heads[0], device=device),
        {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()},
        list(zip(*histories, strict=True)),
        after,
    )


def assert_faulty(call, backend, bad, message, **options):
    """`eager` reads the values, and raises before it writes. A kernel gives NaN in `out[bad]`."""
    caches = call.k_cache, call.v_cache
    before = [bits(x).clone() for x in caches]
    if backend == "eager":
        with pytest.raises(ValueError, match=message):
            call.run(backend, **options)
        assert all(map(torch.equal, map(bits, caches), before))
        return None
    out, lse = call.run(backend, **options)
    assert out[bad].isnan().all()
    assert (lse.T if out.ndim == 3 else lse)[bad].isnan().all()
    return out, lse
