"""How work and memory grow with length, by counts, and what happens at the size limits."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import memory
from granite_swa_kernels import attention, attention_varlen, attention_with_kvcache
from granite_swa_kernels.backends.problem import MAX_TOKENS
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_with_kvcache
from tests.support import attend, random_call

from .test_eager import run_directly


def growth(measure, tokens):
    return measure(10 * tokens) / measure(tokens)


@pytest.mark.parametrize("window", [128, None])
def test_memory_grows_tenfold(window, backend, runner, device, half, monkeypatch):
    """Forward and backward. All memory is taken on the host, so without a GPU the kernels need not run."""
    if backend != "eager" and runner != "gpu":
        monkeypatch.setattr("granite_swa_kernels.backends.common.launching.step", lambda *_: None)

    def peak(tokens):
        call = random_call(device, half, (1, tokens), heads=(2, 1), dim=64, window=window)
        return memory.peak(lambda: call.run(backend), device.type)["peak_mb"]

    assert 3 < growth(peak, 640 if backend == "eager" else 8192) <= 10.3  # peaks are rounded to 0.1 MB


def test_a_window_layers_work_grows_tenfold(backend, request, half):
    """A little more than that, since the first rows have short windows. `hopper` needs a longer start, since each of
    its blocks passes 128 queries that are not its own."""
    simulator = backend == "eager" or request.getfixturevalue("kernels")
    if not simulator:
        pytest.skip("needs the ptxsim simulator")

    def counts(tokens):
        call = random_call("cpu", half, (1, tokens), heads=(5, 1), dim=64, window=128)
        if backend == "eager":
            with FlopCounterMode(display=False) as counter:
                run_directly(call, 128)
            return torch.tensor([counter.get_total_flops()])
        start = len(simulator.launches)
        call.run(backend)
        rows = [
            (x.flops.total(), x.instructions.total(), x.read_bytes + x.written_bytes)
            for x in simulator.launches[start:]
        ]
        return torch.tensor(rows).sum(0)

    ratios = growth(counts, 2048 if backend == "hopper" else 512)
    assert ((ratios > 7) & (ratios < 11.5)).all(), ratios


@pytest.mark.parametrize("queries", [1, 40])
def test_the_last_keys_of_the_longest_sequence(queries, backend, device, half):
    call = random_call(device, half, (1, queries), (1, 1), window=128)
    k, v = (x.expand(1, MAX_TOKENS, -1, -1) for x in (call.k, call.v))
    out, lse = attend(call.q, k, v, call.sinks, window=128, backend=backend)
    call.replace(k=k[:, :200], v=v[:, :200]).check({"out": out, "lse": lse})


ONE, CU = torch.zeros(1, 1, 1, 16), torch.tensor([0, 1])
LONG = ONE.expand(1, MAX_TOKENS + 1, 1, 16)
BEYOND = {
    "queries": lambda: attention(LONG, ONE, ONE),
    "packed keys": lambda: attention_varlen(ONE[0], LONG[0], LONG[0], CU, CU),
    "slots": lambda: attention_with_kvcache(ONE, LONG, LONG, 1),
    "pages": lambda: attention_with_kvcache(ONE, ONE, ONE, 1, block_table=CU[:1].expand(1, MAX_TOKENS + 1)),
    "tokens through a ring": lambda: attention_with_kvcache(ONE, ONE, ONE, MAX_TOKENS + 1, ring=True, window=1),
    "flash_attn keys": lambda: flash_attn_func(ONE, LONG, LONG),
    "flash_attn slots": lambda: flash_attn_with_kvcache(ONE, LONG, LONG, cache_leftpad=CU[:1]),
}


@pytest.mark.parametrize("name", BEYOND)
def test_beyond_a_limit_nothing_is_allocated(name):
    def refused():
        with pytest.raises(ValueError, match=str(MAX_TOKENS)):
            BEYOND[name]()

    assert memory.peak(refused, "cpu") == {"peak_mb": 0}
