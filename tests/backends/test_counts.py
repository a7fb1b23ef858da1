"""What the compiled sm_90 kernels move and multiply, at the 2b model's heads. These are counts, not timings."""

import math
from importlib import import_module

import pytest
import torch

from granite_swa_kernels import attention, attention_varlen
from granite_swa_kernels.backends import tables

TOKENS, HEADS, KV_HEADS, DIM = 1024, 20, 4, 128


@pytest.fixture
def simulator(kernels):
    if kernels is None:
        pytest.skip("needs the ptxsim simulator")
    return kernels


def launches(simulator, backend, window, tokens=TOKENS, heads=(HEADS, KV_HEADS)):
    """Those of the forward pass, those of the backward pass, and the useful FLOPs of one matrix product."""
    q, k, v = (torch.randn(1, tokens, n, DIM, dtype=torch.bfloat16, requires_grad=True) for n in (*heads, heads[1]))
    out = attention(q, k, v, torch.randn(heads[0], requires_grad=True), window=window, backend=backend)
    forward = list(simulator.launches)
    out.backward(torch.randn_like(out))
    pairs = sum(min(row + 1, window or tokens) for row in range(tokens))
    return forward, simulator.launches[len(forward) :], 2 * pairs * heads[0] * DIM


def dram(passed):
    return sum(launch.unique_read_bytes + launch.unique_written_bytes for launch in passed) / TOKENS


def l2(passed):
    return sum(launch.read_bytes + launch.written_bytes for launch in passed) / TOKENS


def flops(passed):
    assert all(set(launch.flops) <= {"wgmma.bf16"} for launch in passed)
    return sum(launch.flops.total() for launch in passed)


def largest_bound(passed):
    """The resource that the main kernel would keep busy longest, if its work were spread over an H100's 132 SMs."""
    launch = max(passed, key=lambda launch: launch.flops.total())
    share = min(math.prod(launch.grid), 132) / 132
    bounds = {name: time * (1 if name in ("dram", "l2") else share) for name, time in launch.h100_bounds.items()}
    return max(bounds, key=bounds.get)


def instructions(passed):
    """The SASS instructions that one warp of the main kernel's busiest warpgroup issues, over all blocks."""
    launch = max(passed, key=lambda launch: launch.flops.total())
    return sum(instruction.executed for instruction in launch.sass_loops[0]) / 4


def shares_operands():
    return import_module("granite_swa_kernels.backends.hopper.compat").SHARES_OPERANDS


def assert_clean(passed, backend):
    """In a Triton kernel, a few spilled words cost less than smaller tiles."""
    assert [
        launch.name for launch in passed if launch.wgmma_serialised or (launch.spills and backend == "hopper")
    ] == []


def test_window_layer(kernel_backend, simulator):
    """Work is measured against whole windows, which is what a long sequence has."""
    forward, backward, _ = launches(simulator, kernel_backend, 128)
    product = 2 * TOKENS * 128 * HEADS * DIM
    assert dram(forward) <= 13_000
    assert dram(backward) <= (20_000 if kernel_backend == "hopper" else 33_500)
    assert flops(forward) <= 1.55 * 2 * product
    assert flops(backward) <= 2.1 * 5 * product
    assert l2(forward) <= (18_000 if kernel_backend == "hopper" else 24_000)
    assert_clean(forward + backward, kernel_backend)


def test_hopper_window_layer_with_ranges_as_long_as_the_headline_shapes(simulator, request):
    """Four blocks share 4,096 tokens of one key head. DRAM cannot move more than L2 does, whatever the cache keeps."""
    forward, backward, product = launches(simulator, "hopper", 128, TOKENS * KV_HEADS, (HEADS // KV_HEADS, 1))
    assert l2(forward) <= 18_000
    assert l2(backward) <= 26_000
    assert flops(backward) <= 1.65 * 5 * product
    assert largest_bound(forward) == "dram"
    if not shares_operands():
        reason = "from Triton 3.9, the backward reads q and dO from shared memory for each tile of keys"
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert largest_bound(backward) == "dram"


@pytest.mark.parametrize(("spread", "most"), [(False, 1300), (True, 1100)])
def test_hopper_window_backward_instructions_a_step(simulate, monkeypatch, spread, most):
    """One block passes 8,192 tokens, 3 steps for each 32. Without shared operands, q and dO need more descriptors."""
    entry = tables.table(90)["window/d128/16bit"]
    monkeypatch.setitem(entry, "hopper.backward", entry["hopper.backward"] | {"OVERLAP": spread, "SPREAD": spread})
    with simulate(sm_count=1, hazards=False) as simulator:
        _, backward, _ = launches(simulator, "hopper", 128, 8192, (5, 1))
    assert 1000 < instructions(backward) / (8192 // 32 * 3) <= most + (0 if shares_operands() else 100)
    assert_clean(backward, "hopper")


@pytest.mark.parametrize(("window", "most"), [(128, 1.35), (None, 1.5)])
def test_hopper_forward_on_short_documents(simulator, window, most):
    """No tile is multiplied for an empty item, or loaded from before a document. Each costs little more than usual."""

    def forward(documents, length):
        q, k = (torch.randn(documents * length, n, DIM, dtype=torch.bfloat16) for n in (5, 1))
        cu = torch.arange(documents + 1, dtype=torch.int32) * length
        attention_varlen(q, k, k, cu, cu, torch.zeros(5), window=window, backend="hopper")
        return simulator.launches[-1:]

    short, long = forward(8, 128 if window else 384), forward(1, 2048)
    assert instructions(short) / flops(short) <= most * instructions(long) / flops(long)
    if window:
        assert short[0].wavefronts["tma"] <= long[0].wavefronts["tma"] / 2
    else:
        assert flops(short) == 8 * 5 * (1 + 2 + 3) * 4 * 128 * 128 * DIM


@pytest.mark.slow
@pytest.mark.parametrize("consumers", ["shipped", 3])
def test_hopper_full_layer_wastes_little_at_8192_tokens(simulator, consumers, monkeypatch):
    """The shipped forward, with two consumers, is faster on an H100 than the simulator's bound for L2 allows."""
    if consumers == 3:
        options = {"CONSUMERS": 3, "STAGES": 2, "OVERLAP": True, "TURNS": True, "Q_IN_REGISTERS": False}
        monkeypatch.setitem(tables.table(90)["full/d128/16bit"], "hopper.forward", options)
    forward, backward, product = launches(simulator, "hopper", None, 8192, (1, 1))
    assert flops(forward) <= 1.05 * 2 * product
    assert flops(backward) <= 1.05 * 5 * product
    assert (largest_bound(forward), largest_bound(backward)) == ("tensor" if consumers == 3 else "l2", "tensor")


def test_full_layer(kernel_backend, simulator):
    """Only the tiles on the diagonal do useless work: 128 keys a row at most."""
    forward, backward, product = launches(simulator, kernel_backend, None)
    limit = product + 2 * TOKENS * 128 * HEADS * DIM
    assert flops(forward) <= 2 * limit
    assert flops(backward) <= (5 if kernel_backend == "hopper" else 7) * limit
    assert_clean(forward + backward, kernel_backend)


def test_shared_memory_traffic_of_a_window_layer_before_hopper(simulator):
    """There shared memory is the bound. These are the tiles that were fastest as `mma.sync` code on an H100."""
    with import_module("ptxsim").device("sm_80") as before_hopper:
        forward, backward, _ = launches(before_hopper, "triton", 128, heads=(5, 1))
    assert sum(sum(launch.wavefronts.values()) for launch in forward + backward) / TOKENS <= 1_350
