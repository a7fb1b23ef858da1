"""Draws calls from a seed. Torch's own generator fills the tensors, so one call can be had with many sets of values.

What a kernel is compiled for comes from the `Family`, which `FAMILY_SIZE` seeds in a row share. The rest is the seed's.
"""

import math
import random
from typing import NamedTuple

import torch

from granite_swa_kernels.backends.problem import NARROW
from granite_swa_kernels.backends.tables import FEW_ROWS
from tests.caches import cache_call
from tests.support import LAYOUTS, packed_call, random_call

FAMILY_SIZE = 50
EDGES = [1, 2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257]
WORKS = ["window", "full", "decode"]
BATCHINGS = ["packed", "masked", "dense", "offsets"]


class Family(NamedTuple):
    work: str
    batching: str  # of a call without a cache
    dtype: torch.dtype
    group: int = 5
    dim: int = 128
    v_dim: int = 128
    sinks: torch.dtype | None = torch.float32
    dlse: bool = True
    softcap: bool = False
    sign: int = 1  # of the scale
    index: torch.dtype = torch.int32
    page_size: int | None = None
    fp8: bool = False
    appends: bool = True


def family_of(seed, backend, half):
    """Each work meets each batching. The first three families have the 2b model's kernels, as most other tests do."""
    number = seed if backend == "eager" else seed // FAMILY_SIZE
    family = Family(WORKS[number % 3], BATCHINGS[number % 4], half)
    if number < 3:
        return family
    draw = random.Random(f"family {number} of {backend}")
    dtypes, dims = [half, torch.float16], [64, 128] if backend == "hopper" else [16, 24, 64, 72, 80, 128]
    if backend in ("eager", "triton"):
        dtypes, dims = [*dtypes, torch.float32, torch.float64 if backend == "eager" else half], [8, *dims, 256]
    dtype, fp8 = draw.choice(dtypes), draw.random() < 0.3
    dims = [dim for dim in dims if not (backend == "cuda" and fp8 and dim % 16)]
    dim, general = draw.choice(dims), backend != "hopper"
    return family._replace(
        dtype=dtype,
        group=draw.choice([1, 2, 3, 5, 7, 8]),
        dim=dim,
        v_dim=draw.choice([dim, draw.choice(dims)]) if general else dim,
        sinks=draw.choice([None, torch.float32, torch.float32, half]),
        dlse=draw.random() < 0.5,
        softcap=general and draw.random() < 0.25,
        sign=-1 if general and draw.random() < 0.15 else 1,
        index=draw.choice([torch.int32, torch.int64]),
        page_size=draw.choice([None, None, 1, 16, 23]),
        fp8=fp8,
        appends=draw.random() < 0.8,
    )


class Case(random.Random):
    def __init__(self, seed, backend, device, half):
        super().__init__(seed)
        self.backend, self.device = backend, device
        # The CUDA kernel is compiled ahead, so there too every seed can have a family of its own.
        self.family = family = family_of(seed * FAMILY_SIZE if backend == "cuda" else seed, backend, half)
        # Triton compiles for strides that are multiples of 16, and again for those that are not.
        self.ragged = backend == "triton" and (family.dim | family.v_dim) % 16
        self.kv_heads = 2 if self.ragged else self.choice([1, 1, 2, 3] if family.group < 4 else [1, 1, 1, 2])

    def length(self, most=300):
        return min(
            most, self.choice([0, self.choice(EDGES), self.choice(EDGES), *(self.randint(1, most) for _ in "abc")])
        )

    def window(self, causal):
        narrow = NARROW if causal else NARROW // 2
        widths = [narrow, self.choice([1, 2, narrow - 1]), self.randint(1, narrow)]
        wide = [None, None, narrow + 1, narrow + 1 + self.length()]
        return self.choice({"window": widths, "full": wide, "decode": widths + wide}[self.family.work])

    def mask(self, batch, slots):
        def row():
            start, stop = sorted(self.choice([0, slots, self.randint(0, slots)]) for _ in "ab")
            start, stop = self.choice([(start, stop), (start, slots), (0, max(stop, slots // 2))])
            shown = self.choice([1, 1, 0.98, 0.5, 0.05])
            return [start <= slot < stop and self.random() < shown for slot in range(slots)]

        return torch.tensor([row() for _ in range(batch)], dtype=torch.bool).view(batch, slots)

    def scoring(self):
        family = self.family
        # At 40 one key takes all the weight. Float32's error then lies in a rare tie, and no sample is large enough.
        spread = self.choice([4, 40]) if family.dtype.itemsize == 2 else 4
        scale = self.choice([None, None, 1 / family.dim, spread * family.dim**-0.5])
        return {
            "heads": (family.group * self.kv_heads, self.kv_heads),
            "dim": family.dim,
            "v_dim": family.v_dim,
            "scale": scale if family.sign > 0 else -(scale or 0),
            "softcap": self.choice([0.5, 30.0]) if family.softcap else None,
        }

    def sinks(self, sinks):
        if self.family.sinks is None:
            return None
        limits = torch.finfo(self.family.sinks)
        if self.random() < 0.3:
            sinks[self.randrange(len(sinks))] = self.choice([-math.inf, limits.min, -100, 30, 100, 1e4, limits.max])
        return sinks.to(self.family.sinks)

    def strided(self, x, broadcast=False):
        """The same values in another layout. A broadcast changes them."""
        names = ["misaligned", "dim-strided"] if self.ragged else [x for x in LAYOUTS if broadcast or "broad" not in x]
        if self.random() < 0.5 or not x.numel():
            return x
        layout = LAYOUTS[self.choice(names)]
        return layout(x) if x.ndim == 4 else layout(x[None])[0]

    def call(self):
        """For `attention` or `attention_varlen`."""
        family, causal = self.family, self.random() < 0.75
        options = self.scoring() | {"causal": causal, "window": self.window(causal)}
        few = max(1, FEW_ROWS // family.group)
        # Hopper hands a call without queries or keys to Triton's kernels, and other counts of rows take other tiles.
        least = int(self.backend == "hopper")
        if family.batching == "packed":
            count = self.choice([0, 1, 2, 3, 5, 12])
            most = 500 // (count + 1)
            queries = [self.length(few if family.work == "decode" else most) for _ in range(count)]
            keys = self.choice([queries, [self.length(most) for _ in queries]])
            before, after = (self.choice([0, 0, self.length(70)]) for _ in "ab")
            if self.backend == "triton" and family.work == "decode":
                before = after = 0
            elif self.backend == "triton":
                after = max(after, few * count + 1 - sum(queries) - before)
            after = max(after, least - min(sum(queries), sum(keys)))
            call = packed_call(self.device, family.dtype, queries, keys, before=before, after=after, **options)
            call.options |= {name: call.options[name].to(family.index) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        else:
            batch = max(least, self.choice([0, *[1, 1, 1, 2, 2, 3] * 3]))
            queries = (
                max(least, self.length(few))
                if family.work == "decode"
                else max(few + 1, self.length(300 // max(batch, 1)))
            )
            keys = max(least, self.choice([queries, queries + self.length(), self.length(600)]))
            offsets = [keys - queries, 0, self.randint(-queries, keys), self.choice(EDGES)]
            options["q_offset"] = self.choice([None, None, *offsets])
            if family.batching == "offsets":
                given = [self.choice([*offsets * 3, 2**31 - 1, -(2**31)]) for _ in range(batch)]
                options["q_offset"] = torch.tensor(self.choice([given, given, offsets[2]]), dtype=family.index)
            if family.batching == "masked":
                options["key_mask"] = self.mask(batch, keys)
            call = random_call(self.device, family.dtype, (batch, queries), (batch, keys), **options)
        # Scores far from zero. The sinks follow, or weights would be subnormal, which the kernels flush to zero.
        # Not in float64, where the oracle's own error would be as large as the one that it measures.
        if self.random() < 0.1 and family.dtype != torch.float64:
            sign, scale = self.choice([-1, 1]), options["scale"]
            call.q[..., 0], call.k[..., 0] = 32, 32 * sign
            call.sinks += 0 if family.softcap else 1024 * sign * (family.dim**-0.5 if scale is None else scale)
        return call.replace(
            q=self.strided(call.q, broadcast=True),
            k=self.strided(call.k),
            v=self.strided(call.v),
            sinks=self.sinks(call.sinks),
            dout=self.strided(call.dout, broadcast=True),
            dlse=call.dlse if family.dlse else None,
        )

    def cache_call(self):
        """For `attention_with_kvcache`."""
        family = self.family
        queries = self.choice([1, 1, 1, 2, 3, self.randint(1, 16), 1 + self.length(70)])
        new = self.choice([queries, queries, 1 + self.length(70)]) if family.appends else 0
        lengths = [self.length(self.choice([300, 300, 700])) for _ in range(self.randint(1, 3))]
        window = self.choice([None, 128, 1 + self.length()])
        options = self.scoring() | {"window": window, "num_splits": self.choice([None, None, 1, 2, 3, 9, 40])}
        if window and self.random() < 0.6:
            options |= {"ring": True, "slots": max(1, window - 1 + queries - new) + self.choice([0, 0, 1, new, 50])}
        else:
            options["slots"] = max(1, max(lengths) + new + self.choice([0, 0, 0, 1, 40]))
        if family.batching == "masked":
            options["key_mask"] = self.mask(len(lengths), self.choice([max(lengths) + new, self.length()]))
        layout = {"page_size": family.page_size, "fp8": family.fp8}
        call = cache_call(self.device, family.dtype, lengths, queries, new, **layout, **options)
        call.q, call.sinks = self.strided(call.q, broadcast=True), self.sinks(call.sinks)
        call.k_cache, call.v_cache = self.strided(call.k_cache), self.strided(call.v_cache)
        call.lengths = call.lengths.to(family.index)
        call.options |= {name: self.strided(call.options[name]) for name in "kv" if new}
        if family.page_size:
            call.options["block_table"] = call.options["block_table"].to(family.index)
        return call
