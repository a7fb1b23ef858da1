"""Property tests: calls drawn from seeds, on every backend, against the oracle.

    GRANITE_SWA_STRESS=long python -m pytest -s tests/backends/test_stress.py

runs many more seeds than the default, and prints each backend's count. A failure names the seed that repeats it.
"""

import collections
import functools
import itertools
import math
import os
from unittest import mock

import pytest
import torch

from granite_swa_kernels import flash_attn, merge_attention, oracle
from tests.support import attend

from .draws import FAMILY_SIZE, Case

MODE = os.environ.get("GRANITE_SWA_STRESS", "quick")  # or `long`, or one seed, or `first:stop`
SAMPLES = (1, 8, 64)


@pytest.fixture(scope="module")
def tally():
    counts = collections.defaultdict(collections.Counter)
    yield counts
    for backend, count in counts.items():
        print(f"\n{backend}: {count['passed']} cases passed, {count['redrawn']} of them on a larger sample", end="")


def seeds(backend, quick, long):
    if MODE == "quick":  # for a kernel, from the first two families
        return [first + n for first in (0, quick if backend == "eager" else FAMILY_SIZE) for n in range(quick)]
    first, _, stop = (f"0:{long}" if MODE == "long" else MODE).partition(":")
    return range(int(first), int(stop or int(first) + 1))


def measure(verify):
    """The errors that `verify` would have the oracle judge. Its other assertions stand."""
    found = {}
    with mock.patch.object(oracle, "check", lambda *args, **options: found.update(oracle.errors(*args, **options))):
        verify()
    assert found
    return found


def pooled(errors):
    """The error of several samples as one. Its bounds are no wider than the oracle's for their concatenation."""
    table = torch.tensor(errors, dtype=torch.float64)
    return oracle.Error(*table[:, :2].amax(0).tolist(), *table[:, 2:].square().mean(0).sqrt().tolist())


def judge(seed, verify):
    """The bound is twice plain PyTorch's error, and on a handful of numbers that may be small by luck.

    So a case that exceeds it is judged together with more sets of values for the same call, up to `SAMPLES[-1]`.
    Returns how many it took.
    """
    samples = []
    for size in SAMPLES:
        while len(samples) < size:
            torch.manual_seed(seed + (len(samples) << 20))
            samples.append(measure(lambda: verify(seed)))
        errors = {name: pooled([found[name] for found in samples]) for name in samples[0]}
        if not (failed := {name: error for name, error in errors.items() if not error.passed}):
            return size
    raise AssertionError(failed)


@pytest.fixture
def stress(tally, request, monkeypatch, device, half):
    monkeypatch.setattr("tests.support.MAY_REFUSE", ())

    def run(backend, verify, quick, long):
        failures = []
        for seed in seeds(backend, quick, long):
            try:
                needed = judge(seed, lambda seed: verify(Case(seed, backend, device, half)))
                tally[backend].update(passed=1, redrawn=needed > 1)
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
        call.verify("eager", as_flash_attn)

    stress("eager", verify, 10, 200)
