"""Property tests: calls drawn from seeds, on every backend, against the oracle.

    GRANITE_SWA_STRESS=long python -m pytest -s tests/backends/test_stress.py

runs many more seeds than the default, and prints each backend's count. A failure names the seed that repeats it.
"""

import collections
import functools
import itertools
import math
import os

import pytest
import torch

from granite_swa_kernels import flash_attn, merge_attention
from tests.support import attend

from .draws import FAMILY_SIZE, Case

MODE = os.environ.get("GRANITE_SWA_STRESS", "quick")  # or `long`, or one seed, or `first:stop`


@pytest.fixture(scope="module")
def tally():
    counts = collections.Counter()
    yield counts
    for backend, count in counts.items():
        print(f"\n{backend}: {count} cases passed", end="")


def seeds(backend, quick, long):
    if MODE == "quick":  # for a kernel, from the first two families
        return [first + n for first in (0, quick if backend == "eager" else FAMILY_SIZE) for n in range(quick)]
    first, _, stop = (f"0:{long}" if MODE == "long" else MODE).partition(":")
    return range(int(first), int(stop or int(first) + 1))


@pytest.fixture
def stress(tally, request, monkeypatch, device, half):
    monkeypatch.setattr("tests.support.MAY_REFUSE", ())

    def run(backend, verify, quick, long):
        failures = []
        for seed in seeds(backend, quick, long):
            try:
                torch.manual_seed(seed)
                verify(Case(seed, backend, device, half))
                tally[backend] += 1
            except Exception as error:
                failures.append(f"GRANITE_SWA_STRESS={seed} python -m pytest '{request.node.nodeid}'\n    {error!r}")
                if str(seed) == MODE:
                    raise
                if len(failures) == 10:
                    break
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    return run


def test_attention(backend, stress):
    sizes = (40, 2400) if backend == "eager" else (6, (8 if backend == "triton" else 6) * FAMILY_SIZE)
    stress(backend, lambda case: case.call().verify(backend), *sizes)


def test_kvcache(cache_backend, stress):
    sizes = (40, 1200) if cache_backend == "eager" else (6, 6 * FAMILY_SIZE)
    stress(cache_backend, lambda case: case.cache_call().verify(cache_backend), *sizes)


def test_merged_shards(stress):
    def in_shards(cuts, q, k, v, sinks=None, *, q_offset, key_mask=None, **options):
        offset = torch.as_tensor(k.shape[1] - q.shape[1] if q_offset is None else q_offset, device=q.device)
        offset = offset.long().clamp(-(2**28), 2**28)
        parts = []
        for keys in itertools.starmap(slice, itertools.pairwise(cuts)):
            mask = None if key_mask is None else key_mask[:, keys]
            parts.append(attend(q, k[:, keys], v[:, keys], q_offset=offset - keys.start, key_mask=mask, **options))
        return merge_attention(*zip(*parts, strict=True), sinks)

    def verify(case):
        case.family = case.family._replace(batching=case.choice(["dense", "masked", "offsets"]))
        call = case.call()
        slots = call.k.shape[1]
        cuts = [0, *sorted(case.randint(0, slots) for _ in range(case.randint(0, 3))), slots]
        call.verify("eager", functools.partial(in_shards, cuts))

    stress("eager", verify, 10, 200)


def test_flash_attn(stress):
    def as_flash_attn(q, k, v, sinks=None, *, window, scale, causal, softcap, backend, **packing):
        options = {"window_size": ((window or 0) - 1,) * 2, "softcap": softcap or 0.0, "learnable_sink": sinks}
        function = flash_attn.flash_attn_varlen_func if packing else flash_attn.flash_attn_func
        lengths = (*packing.values(), len(q), len(k)) if packing else ()
        out, lse, _ = function(q, k, v, *lengths, 0.0, scale, causal, return_attn_probs=True, **options)
        return out, lse.masked_fill(lse.isposinf(), -math.inf)

    def verify(case):
        case.family = case.family._replace(batching=case.choice(["dense", "packed"]))
        call = case.call()
        call.options.pop("q_offset", None)
        if not call.options["causal"] and (call.options["window"] or 0) > call.k.shape[-3]:
            call.options["window"] = None  # as flash-attn takes it
        call.verify("eager", as_flash_attn)

    stress("eager", verify, 10, 200)
