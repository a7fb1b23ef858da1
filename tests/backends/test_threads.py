"""Calls from several threads at once, each on a stream of its own if there is a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from granite_swa_kernels import attention_with_kvcache
from tests.caches import cache_call
from tests.support import assert_identical, packed_call, random_call, skip_if_refused

ROUNDS = 3
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "triton")]


def at_once(work, items, device):
    """Each item's results, `ROUNDS` of them."""
    barrier = threading.Barrier(len(items), timeout=300)

    def repeat(item):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            barrier.wait()
            return [work(item) for _ in range(ROUNDS)]

    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(len(items)) as pool:
        results = list(pool.map(repeat, items))
    torch.get_device_module(device).synchronize()
    return results


@pytest.mark.parametrize("name", ["eager", *ON_GPU, pytest.param("hopper", marks=pytest.mark.gpu)])
def test_attention(name, device, half, sized):
    tokens = sized(40, 3000)
    calls = [random_call(device, half, (2, tokens + window), dim=64, window=window) for window in (7, 128)]
    calls += [random_call(device, half, (1, tokens), dim=64), packed_call(device, half, [tokens, 31], dim=64)]
    for call, rounds in zip(calls, at_once(lambda call: call.run(name), calls, device), strict=True):
        call.check(rounds[0])
        for results in rounds[1:]:
            call.check_repeat(results, rounds[0], name)


@pytest.mark.parametrize("name", ["eager", *ON_GPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kvcache(name, device, half, sized):
    def step(call):
        """Writes the same tokens each time. `CacheCall.run` patches torch, which threads must not do."""
        with skip_if_refused(name):
            return attention_with_kvcache(*call.inputs, return_lse=True, backend=name, **call.options)

    layouts = [{"num_splits": 5}, {"num_splits": 5}, {"page_size": 16}, {"ring": True, "window": 128, "slots": 128}]
    calls = [cache_call(device, half, [sized(300, 900), 40], **layout) for layout in layouts]
    for call, rounds in zip(calls, at_once(step, calls, device), strict=True):
        call.check(*rounds[0])
        for results in rounds[1:]:
            assert_identical(dict(enumerate(results)), dict(enumerate(rounds[0])))
