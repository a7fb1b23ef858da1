"""What the compiled sm_90 decode kernels move, and that no schedule changes their results. Counts, not timings."""

import pytest
import torch

from granite_swa_kernels import attention
from tests.caches import cache_call

SMS = 132


@pytest.fixture
def simulate(cache_backend, runner):
    if cache_backend == "eager" or runner != "ptxsim":
        pytest.skip("needs compiled kernels in the ptxsim simulator")
    import ptxsim

    return ptxsim.device


def launches(simulate, backend, lengths, **options):
    call = cache_call("cpu", torch.bfloat16, lengths, heads=(20, 4), **options)
    with simulate("sm_90", sm_count=SMS) as simulator:
        call.run(backend)
    assert not any(launch.spills for launch in simulator.launches)
    return simulator.launches


def test_a_full_layer_keeps_every_sm_busy(cache_backend, simulate):
    main, _ = launches(simulate, cache_backend, [20_000])
    assert main.grid[0] * main.grid[1] >= SMS
    assert main.unique_read_bytes <= 1.05 * 2048 * 20_000


@pytest.mark.parametrize("options", [{}, {"page_size": 16, "queries": 16}], ids=str)
def test_each_further_token_is_requested_once_for_all_rows(cache_backend, simulate, options):
    short, long = (launches(simulate, cache_backend, [n], num_splits=1, **options)[0].read_bytes for n in (1024, 2048))
    assert 2048 <= (long - short) / 1024 <= 1.05 * 2048


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("ring", [False, True])
def test_a_window_layer_reads_its_window_in_one_launch(cache_backend, simulate, batch, ring):
    moved = set()
    for length in (200, 900):
        options = {"window": 128, "ring": ring, "slots": 128 if ring else 1024}
        (launch,) = launches(simulate, cache_backend, [length] * batch, **options)
        moved.add(launch.unique_read_bytes + launch.unique_written_bytes)
    (total,) = moved
    assert total <= 1.06 * 2048 * 128 * batch


@pytest.mark.parametrize(
    "options",
    [
        {"num_splits": 1, "page_size": 16},
        {"num_splits": 2, "fp8": True},
        {"ring": True, "window": 128, "slots": 128, "queries": 3},
        {"ring": True, "window": 128, "slots": 128, "queries": 16},
    ],
    ids=str,
)
def test_the_schedule_changes_nothing(cache_backend, simulate, options):
    results = []
    for architecture, seed, early in (("sm_90", 1, False), ("sm_90", 2, True), ("sm_90", 3, False), ("sm_80", 4, True)):
        torch.manual_seed(0)
        call = cache_call("cpu", torch.bfloat16, [700, 129], **options)
        with simulate(architecture, seed=seed, early=early):
            results.append(call.verify(cache_backend)[0])
    assert all(torch.equal(results[0], other) for other in results[1:3])


def test_attention_splits_the_keys_of_a_single_query(runner, kernels):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    q, k = torch.randn(1, 1, 5, 128).bfloat16(), torch.randn(1, 4096, 1, 128).bfloat16()
    attention(q, k, k, backend="triton")
    assert kernels.launches[0].grid[1] >= 4
