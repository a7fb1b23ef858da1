"""What the compiled sm_90 decode kernels move, and that no schedule changes their results. Counts, not timings."""

import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from bench.simulator import a_block_for_each_item, busiest_sm
from granite_swa_kernels import attention, attention_with_kvcache, oracle
from granite_swa_kernels.backends.eager import cache as eager_cache
from tests import simulated_extension
from tests.caches import cache_call
from tests.support import assert_every_warp_waits, random_call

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
    assert_loads_whole_rows(max(simulator.launches, key=lambda launch: launch.read_bytes))
    return simulator.launches


def test_a_full_layer_keeps_every_sm_busy(cache_backend, simulate):
    main, _ = launches(simulate, cache_backend, [20_000])
    assert main.grid[0] * main.grid[1] >= SMS
    assert main.unique_read_bytes <= 1.05 * 2048 * 20_000


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_from_sm_90_the_kernels_start_early_and_touch_nothing_before_they_wait(arch, cache_backend, simulate):
    call = cache_call("cpu", torch.bfloat16, [300], 2, ring=True, window=128, slots=128, num_splits=2)
    # The extension asks once in each thread what the device runs.
    with simulate(arch) as simulator, ThreadPoolExecutor(1) as thread:
        thread.submit(call.verify, cache_backend).result()
        simulator.until_wait = arch == "sm_90"
        thread.submit(call.run, cache_backend).result()
    assert len(simulator.launches) == 6  # twice the attention, the merge and the append
    for whole, early in zip(simulator.launches[:3], simulator.launches[3:], strict=True):
        if arch == "sm_90":
            assert_every_warp_waits(whole)
            assert (early.read_bytes, early.written_bytes, early.atomic_bytes) == (0, 0, 0)
        else:
            assert not whole.dependent


def on_shared_pages(lengths, queries, packed, heads=4, **options):
    """A call on a cache whose sequences all use the same few pages, which changes no count of requests."""
    pool, q = torch.randn(64, 16, heads, 128).bfloat16(), torch.randn(sum(queries), 5 * heads, 128).bfloat16()
    options["block_table"] = torch.randint(64, (len(lengths), 4096), dtype=torch.int32)
    if packed:
        options["cu_seqlens_q"] = torch.tensor([0, *queries]).cumsum(0).int()
    q = q if packed else q.unflatten(0, (len(lengths), -1))
    sinks = torch.zeros(5 * heads)
    return partial(attention_with_kvcache, q, pool, pool, torch.tensor(lengths).int(), sinks, **options)


_draw = random.Random(0)
RAGGED = [min(int(_draw.lognormvariate(math.log(1500), 0.8)), 8192) for _ in range(64)]
ONE_LONG = [65_536, *(_draw.randrange(256, 1024) for _ in range(63))]


@pytest.mark.parametrize(
    ("lengths", "tokens", "packed"),
    [(RAGGED, 1, False), (RAGGED, 4, True), (ONE_LONG, 1, True)],
    ids=["1", "4", "long"],
)
def test_ragged_lengths_keep_every_sm_equally_busy(cache_backend, simulate, lengths, tokens, packed, request):
    """All blocks are resident at once. Any two may share an SM, so the busiest block bounds the busiest SM."""
    with simulate("sm_90", sm_count=SMS, hazards=False) as simulator:
        on_shared_pages(lengths, [tokens] * 64, packed)(backend=cache_backend)
    main = max(simulator.launches, key=lambda launch: launch.read_bytes)
    blocks = main.read_bytes_by_cta
    assert len(blocks) % SMS == 0
    assert len(blocks) <= SMS * main.ctas_per_sm
    assert max(blocks) <= 1.15 * sum(blocks) / len(blocks)
    if (cache_backend, tokens) == ("triton", 4) and pytest.importorskip("triton").__version__.startswith("3.6."):
        reason = "Triton 3.6 has each thread look up the pages of its own rows, which adds 4% to the requests"
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert main.read_bytes <= 1.06 * 2048 * sum(lengths)


def drawn_mix(seed):
    """Lengths and queries: one to three chunks, most on a context, among decodes."""
    draw = random.Random(seed)
    queries = [round(33 * 12 ** draw.random()) for _ in range(draw.randint(1, 3))]
    contexts = [round(3000 * 3 ** draw.random()), *(draw.choice([0, 600, 4000]) for _ in queries[1:])]
    decodes = [(draw.randrange(4, 3000), draw.choice([1, 4])) for _ in range(draw.choice([0, 3, 9]))]
    requests = [(context + n, n) for context, n in zip(contexts, queries, strict=True)] + decodes
    return tuple(map(list, zip(*draw.sample(requests, len(requests)), strict=True)))


@pytest.mark.parametrize(
    "mix",
    [([256, 8192], [256, 33]), *map(drawn_mix, range(3))]
    + [pytest.param(drawn_mix(seed), marks=pytest.mark.slow) for seed in range(3, 12)],
    ids=lambda mix: "-".join(map(str, mix[1])),
)
def test_any_mix_keeps_every_sm_busy(serving_backend, runner, mix):
    """With a quarter of the heads and of the SMs."""
    if serving_backend == "eager" or runner != "ptxsim":
        pytest.skip("needs compiled kernels in the ptxsim simulator")
    with a_block_for_each_item(), pytest.importorskip("ptxsim").device("sm_90", sm_count=33, hazards=False) as gpu:
        on_shared_pages(*mix, True, heads=1)(backend=serving_backend)
    most, mean = busiest_sm(gpu.launches, 33)
    assert most <= 1.5 * mean


@pytest.mark.parametrize(("queries", "causal"), [(100, True), (100, False), (20, False)])
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_attention_shares_out_a_short_chunk_on_long_keys(runner, name, queries, causal):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    simulated_extension.install()  # `hopper` leaves 20 queries to its decode kernel
    call = random_call("cpu", torch.bfloat16, (1, queries), (1, 9000), heads=(5, 1))
    with a_block_for_each_item(), pytest.importorskip("ptxsim").device("sm_90", sm_count=33) as gpu:
        out = attention(*call.inputs, causal=causal, backend=name)
    oracle.check({"out": out}, *call.inputs, causal=causal)
    most, mean = busiest_sm(gpu.launches, 33)
    assert most <= 1.5 * mean


@pytest.mark.parametrize("queries", [4, [4, 1, 9]], ids=["dense", "packed"])
def test_tiles_of_many_parts_and_of_few_are_merged(cache_backend, simulate, queries):
    call = cache_call("cpu", torch.bfloat16, [3000, 5, 200], queries, page_size=16, slots=2**15)
    with simulate("sm_90", sm_count=SMS) as simulator:
        call.verify(cache_backend)
    assert simulator.launches[0].name == "schedule"


def test_packed_decodes_on_a_window_are_one_launch(cache_backend, simulate):
    with simulate("sm_90", sm_count=SMS) as simulator:
        on_shared_pages(RAGGED, [1] * 60 + [0, 4, 4, 100], True, window=128)(backend=cache_backend)
    (launch,) = simulator.launches
    assert not launch.spills
    assert_loads_whole_rows(launch)


def assert_loads_whole_rows(launch):
    """Triton loads one element at a time wherever it cannot tell that the rows are aligned."""
    assert not [op for op in launch.by("opcode") if re.fullmatch(r"(ld|st)\.global\.[bu](8|16)", op)]


def test_packed_decodes_on_a_window_are_linear_in_the_requests(cache_backend, simulate):
    """All but 64 are empty, so that what they read is the cost of finding a request."""
    each = []
    for batch in (256, 2048):
        call = on_shared_pages([1] * batch, [0] * (batch - 64) + [1] * 64, True, window=128)
        with simulate("sm_90", sm_count=SMS, hazards=False) as simulator:
            call(backend=cache_backend)
        main = simulator.launches[-1].read_bytes_by_cta
        each.append(sum(main[4 * (batch - 256) : 4 * batch]) + sum(x.read_bytes for x in simulator.launches[:-1]))
    assert each[1] <= 1.1 * each[0]


@pytest.mark.parametrize("window", [128, None])
def test_the_launches_do_not_depend_on_the_mix(cache_backend, simulate, window):
    """So one CUDA graph serves them all. A chunk goes to the forward kernel, and nothing else does."""
    grids, flops = set(), []
    for queries in ([197, 1, 1, 1], [197, 0, 3, 0], [1, 1, 1, 1]):
        call = on_shared_pages([600, 900, 30, 5], [50] * 4, True, window=window)
        with simulate("sm_90", sm_count=4) as simulator:
            call(cu_seqlens_q=torch.tensor([0, *queries]).cumsum(0).int(), backend=cache_backend)
        grids.add(tuple((launch.name, launch.grid) for launch in simulator.launches))
        flops.append(sum(launch.flops.total() for launch in simulator.launches if launch.name == "forward"))
    assert len(grids) == 1
    assert flops[0] == flops[1] > flops[2]


@pytest.mark.parametrize("window", [128, None])
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_a_chunk_costs_what_the_dense_kernel_does(runner, name, window):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    call, k = on_shared_pages([1024] * 2, [256] * 2, True, window=window), torch.randn(2, 1024, 4, 128).bfloat16()
    with pytest.importorskip("ptxsim").device("sm_90", sm_count=4, hazards=False) as simulator:
        call(backend=name)
        attention(call.args[0].view(2, 256, 20, 128), k, k, call.args[4], window=window, backend=name)
    *paged, dense = simulator.launches
    assert sum(x.read_bytes + x.written_bytes for x in paged) <= 1.25 * (dense.read_bytes + dense.written_bytes)
    assert sum(x.flops.total() for x in paged) <= 1.25 * dense.flops.total()


@pytest.mark.parametrize(
    ("arch", "dim"),
    [("sm_80", 128)] + [pytest.param(*x, marks=pytest.mark.slow) for x in (("sm_89", 64), ("sm_120", 128))],
)
def test_an_fp8_chunk_costs_about_what_a_bfloat16_one_does(runner, arch, dim):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    issued = []
    for fp8 in (False, True):
        call = cache_call("cpu", torch.bfloat16, [500], 128, 0, page_size=16, heads=(5, 1), dim=dim, fp8=fp8)
        with pytest.importorskip("ptxsim").device(arch, sm_count=1) as simulator:
            call.verify("triton")
        (loop, *_), *_ = (launch.sass_loops for launch in simulator.launches if launch.name == "forward")
        assert not [x.text for x in loop if re.search("LDL|STL", x.text)]  # spills
        issued.append(sum(x.executed for x in loop))
    assert issued[1] <= 1.25 * issued[0]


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
        {"page_size": 16, "queries": [3, 70]},
        {"ring": True, "window": 128, "slots": 128, "queries": 3},
        {"ring": True, "window": 128, "slots": 128, "queries": 16},
    ],
    ids=str,
)
def test_the_schedule_changes_nothing(cache_backend, simulate, options):
    results = []
    for architecture, seed, early in (
        ("sm_90", 1, False),
        ("sm_90", 2, True),
        ("sm_90", 103, False),
        ("sm_80", 4, True),
    ):
        torch.manual_seed(0)
        call = cache_call("cpu", torch.bfloat16, [700, 129], **options)
        with simulate(architecture, seed=seed, early=early):
            results.append(call.verify(cache_backend)[0])
    assert all(torch.equal(results[0], other) for other in results[1:3])


def test_a_window_prefill_on_eager_is_linear_in_its_length(monkeypatch):
    forward, rows = eager_cache.forward, []

    def counting(problem, out, lse):
        rows.append(out.shape[1])
        forward(problem, out, lse)

    monkeypatch.setattr(eager_cache, "forward", counting)
    monkeypatch.setattr(eager_cache, "PIECE", 50 * 8)
    for tokens in (200, 800):
        rows.clear()
        cache_call("cpu", torch.float32, [tokens + 70], tokens, new=0, window=20, heads=(2, 1), dim=8).verify("eager")
        assert len(rows) > tokens / 50
        assert sum(rows) <= 2.5 * tokens


def test_attention_splits_the_keys_of_a_single_query(runner, kernels):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    q, k = torch.randn(1, 1, 5, 128).bfloat16(), torch.randn(1, 4096, 1, 128).bfloat16()
    attention(q, k, k, backend="triton")
    assert kernels.launches[0].grid[1] >= 4


@pytest.mark.parametrize(
    ("queries", "options", "expected"),
    [
        ([1, 1], {"window": 128}, ["decode"]),
        ([1, 200], {}, ["schedule", "decode", "combine", "append", "full_forward", "combine"]),
        ([1, 200], {"window": 128}, ["schedule", "decode", "append", "window_forward"]),
        ([1, 200], {"fp8": True, "new": 0}, ["schedule", "decode", "combine", "forward", "combine"]),
        (200, {"new": 0}, ["schedule", "full_forward", "combine"]),
    ],
    ids=str,
)
@pytest.mark.gpu
def test_what_auto_launches_on_sm_90(recorded, queries, options, expected):
    if recorded is None or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the launches of a simulated sm_90")
    cache_call("cuda", torch.bfloat16, [700, 300], queries, page_size=16, **options).verify("auto")
    names = [re.sub(r"^_ZN\d+granite_swa\d+([a-z]+).*", r"\1", launch.name) for launch in recorded.launches]
    assert names == expected
