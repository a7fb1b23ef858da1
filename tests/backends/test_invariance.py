"""`batch_invariant=True`: the same bits in every way that a token can be computed, and what that may cost."""

import contextlib
import random
import re
from functools import partial
from unittest import mock

import pytest
import torch

from bench.simulator import busiest_sm
from granite_swa_kernels import attention, attention_with_kvcache, oracle
from granite_swa_kernels.backends import plans
from granite_swa_kernels.backends.common import splits
from tests.caches import assert_faulty, cache_call
from tests.support import assert_identical, attend, random_call

from . import ways
from .test_known_faults import matching
from .test_kvcache_counts import on_shared_pages

BF16, slow = torch.bfloat16, pytest.mark.slow
# Full layers have three fixed splits. Each kind compiles about ten kernels.
KINDS = {
    "window": {"tokens": 400, "window": 128},
    "full": {"tokens": 1250},
    "full d128": {"tokens": 1100, "dim": 128},
    "fp8": {"tokens": 1100, "fp8": True},
    "odd": {"tokens": 1300, "window": 700, "dtype": torch.float16, "heads": (6, 2), "softcap": 9.0, "page_size": 7},
}


def text_of(kind, seed, device="cpu", **options):
    torch.manual_seed(seed)
    return ways.random_text(device, **{"dtype": BF16, "batch_invariant": True} | KINDS[kind] | options)


@pytest.fixture
def ptxsim(runner):
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    return __import__("ptxsim")


def compare(text, seed, machine=lambda draw: contextlib.nullcontext(), chosen=ways.WAYS):
    """The tokens that differ in each way, from the text as a whole or, on FP8, from one way of serving it."""
    draw = random.Random(seed)
    with machine(draw):
        expected = ways.run(ways.served if text.fp8 else ways.whole, text, -1)
    if not text.fp8:
        options = {name: text.options.get(name) for name in ("window", "softcap")}
        results = {"out": expected[0][None], "lse": expected[1].T[None]}
        oracle.check(results, text.q[None], text.k[None], text.v[None], text.options["sinks"], **options)
    found = {}
    for way in ways.ON_CACHES if text.fp8 else chosen:
        with machine(draw):
            found[way.__name__] = ways.differing(ways.run(way, text, draw.random()), expected)
    return {name: tokens for name, tokens in found.items() if tokens}


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_gives_the_same_bits_on_a_cpu(kind):
    assert compare(text_of(kind, 0), 0) == {}


@pytest.mark.parametrize(
    ("arch", "kind"),
    [("sm_90", "full"), ("sm_86", "window")]
    + [pytest.param("sm_90", kind, marks=slow) for kind in ("window", "odd")]
    + [pytest.param("sm_86", kind, marks=slow) for kind in ("full d128", "fp8")],
)
def test_every_way_gives_the_same_bits_in_the_kernels(ptxsim, arch, kind):
    """The simulator runs PTX. So that the same holds on a GPU, ptxas must have nothing to fuse, and all products must
    be by one family of instructions.
    """
    launches = []

    @contextlib.contextmanager
    def machine(draw):
        with ptxsim.device(arch, sm_count=draw.choice([1, 3, 8, 20]), hazards=False) as simulator:
            yield
        launches.extend(simulator.launches)

    for seed in range(2):
        assert compare(text_of(kind, seed, backend="triton"), seed, machine) == {}
    arithmetic = {launch.ptx: launch for launch in launches if launch.name in ("forward", "decode", "combine")}
    assert {launch.name for launch in arithmetic.values()} >= {"forward", "decode"}
    for ptx in arithmetic:
        assert "mul.rn.f32" in ptx
        assert not re.findall(r"\b(?:mul|add|sub)(?:\.ftz)?\.f32", ptx)
    [family] = {name for launch in launches for name in launch.flops}
    assert family.startswith("wgmma" if arch == "sm_90" else "mma.sync")


def test_without_the_option_the_ways_differ(kernels, device):
    text = text_of("full", 0, device, backend="triton", dim=128, heads=(10, 2), tokens=600, batch_invariant=False)
    assert compare(text, 0, chosen=[ways.continued, ways.served]).keys() == {"continued", "served"}


@pytest.mark.gpu
@pytest.mark.core
def test_auto_keeps_the_bits_in_a_cuda_graph(sized):
    text = text_of("full", 0, "cuda", tokens=sized(1100, 9000))
    expected = ways.whole(text)
    q, length = text.q[None, :1].clone(), torch.ones((), dtype=torch.int32, device="cuda")
    step = partial(attention_with_kvcache, q, text.k[None], text.v[None], length, **text.options)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = step()
    for token in (0, 511, 512, len(text) - 1):
        q.copy_(text.q[token]), length.fill_(token + 1)
        graph.replay()
        assert not ways.differing((out[0], lse[0].T), [x[token : token + 1] for x in expected])


@pytest.mark.gpu
@pytest.mark.real_gpu("the simulator has its own test")
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_gives_the_same_bits_on_a_gpu(kind):
    for seed in range(5):
        assert compare(text_of(kind, seed, "cuda"), seed) == {}


@pytest.mark.parametrize("backend", ["eager", "triton"], indirect=True)
def test_gradients_are_right_and_repeat(backend, device, half):
    invariant = partial(attend, batch_invariant=True)
    call = random_call(device, half, (1, 170), window=None)
    assert_identical(call.verify(backend, invariant), call.run(backend, invariant))
    matching(call, 1e6).verify(backend, invariant)


def mixed_call(device, half):
    """With the kernels of `ways.served`."""
    return cache_call(device, half, [2100, 30, 1500, 600], [1, 0, 2, 1], heads=(5, 1), dim=64, page_size=16)


def test_less_scratch_memory_shares_less_and_gives_the_same_bits(ptxsim, monkeypatch):
    call, results, busiest = mixed_call("cpu", BF16), [], []
    for slots in (99, 15, 1):  # the first request has five splits of five rows
        monkeypatch.setattr(splits, "MOST_PARTIALS", slots * 68)
        plans.clear()
        with ptxsim.device("sm_90", sm_count=4) as simulator:
            results.append(call.verify("triton", batch_invariant=True))
        busiest.append(max(max(launch.read_bytes_by_cta) for launch in simulator.launches))
        assert all(map(torch.equal, results[-1], results[0]))
    assert busiest == sorted(set(busiest))


@pytest.mark.parametrize("sm_count", [4, 40], ids=["few slots", "a part for each split"])
def test_a_short_chunk_on_a_long_context_is_shared_with_the_same_bits(ptxsim, sm_count):
    call = cache_call("cpu", BF16, [12_000, 9], [70, 1], heads=(5, 1), dim=64, page_size=16)
    with ptxsim.device("sm_90", sm_count=1, hazards=False):
        expected = call.run("triton", batch_invariant=True)
    with ptxsim.device("sm_90", sm_count=sm_count, hazards=False) as simulator:
        assert all(map(torch.equal, call.verify("triton", batch_invariant=True), expected))
    [blocks] = (launch.read_bytes_by_cta for launch in simulator.launches if launch.name == "forward")
    assert max(blocks) < (0.8 if sm_count == 4 else 0.05) * sum(blocks) / 3  # of three tiles


@pytest.mark.parametrize("window", [None, 700])
def test_decodes_beside_a_chunk_share_its_scratch_memory(ptxsim, window):
    """The drafts of 20 tokens have two tiles, and the second is not full."""
    options = {"heads": (5, 1), "dim": 64, "page_size": 16, "window": window}
    call = cache_call("cpu", BF16, [2100, 1536, 3000, 1024], [1, 20, 110, 3], **options)
    with ptxsim.device("sm_90", sm_count=1, hazards=False):
        expected = call.run("triton", batch_invariant=True)
    with ptxsim.device("sm_90", sm_count=20) as simulator:
        assert all(map(torch.equal, call.verify("triton", batch_invariant=True), expected))
    merges = [launch for launch in simulator.launches if launch.name == "combine"]
    assert [launch.written_bytes > 0 for launch in merges] == [True, True]


def test_absent_pages_are_hidden_and_bad_ones_give_nan(kernels, device, half):
    call = mixed_call(device, half)
    table = call.options["block_table"]
    table[2, :40] = -1
    call.histories[2][0][: 40 * 16] = torch.nan
    call.verify("triton", batch_invariant=True)
    table[0, 70] = 10**6
    call.lengths[3] = -1
    out, _ = assert_faulty(call, "triton", [0, 3], "", batch_invariant=True)
    assert out[1:3].isfinite().all()


def off_and_on(ptxsim, call, sm_count=4):
    """The launches of each, and the bytes that it allocates."""
    new_empty = torch.Tensor.new_empty
    for on in (False, True):
        made = []

        def noted(*arguments, made=made, **options):
            made.append(new_empty(*arguments, **options))
            return made[-1]

        noting = mock.patch.object(torch.Tensor, "new_empty", noted)
        with ptxsim.device("sm_90", sm_count=sm_count, hazards=False) as simulator, noting:
            call(backend="triton", batch_invariant=on)
        yield simulator.launches, sum(x.nbytes for x in made)


@slow
@pytest.mark.parametrize("window", [128, None])
@pytest.mark.parametrize(
    "requests",
    [None, ([1500, 900], [400, 300]), ([100] * 16, [100] * 16), ([20] * 64, [20] * 64)],
    ids=["training", "chunks", "prompts", "short prompts"],
)
def test_training_and_prefill_take_little_more_work_and_no_more_memory(ptxsim, requests, window):
    call = partial(attention, *random_call("cpu", BF16, (1, 1024), heads=(5, 1)).inputs, window=window)
    if requests:
        call = on_shared_pages(*requests, True, heads=1, window=window)
    (off, off_bytes), (on, on_bytes) = off_and_on(ptxsim, call, 33)
    assert sum(x.flops.total() for x in on) <= 1.3 * sum(x.flops.total() for x in off)
    assert 0 < on_bytes <= off_bytes


@pytest.mark.parametrize(
    ("long", "short", "window"),
    [(65_536, 1024, None), (8192, 1024, None)]
    + [pytest.param(*x, marks=slow) for x in [(40_000, 200, None), (8192, 1024, 128)]],
)
def test_a_decode_reads_little_more_and_one_long_request_fills_the_gpu(ptxsim, long, short, window):
    """One key head on 33 SMs is shared as four are on an H100's 132."""
    draw = random.Random(long)
    lengths = [*(draw.randrange(short // 4, short) for _ in range(63)), long]
    call = on_shared_pages(draw.sample(lengths, 64), [1] * 64, True, heads=1, window=window)
    (off, _), (on, _) = off_and_on(ptxsim, call, 33)
    assert sum(x.read_bytes for x in on) <= 1.1 * sum(x.read_bytes for x in off)
    most, mean = busiest_sm(on, 33)
    assert most <= 1.3 * mean


@slow
def test_drafts_that_overflow_the_scratch_memory_do_not_starve_a_later_request(ptxsim):
    call = on_shared_pages([16_000] * 40 + [65_000, 400], [4] * 40 + [1, 400], True, heads=1)
    with ptxsim.device("sm_90", sm_count=33, hazards=False) as simulator:
        call(backend="triton", batch_invariant=True)
    most, mean = busiest_sm(simulator.launches, 33)
    assert most <= 1.3 * mean


def test_requests_shorter_than_a_split_read_little_more(ptxsim):
    (off, _), (on, _) = off_and_on(ptxsim, on_shared_pages([100] * 64, [1] * 64, True, heads=1), 33)
    assert sum(x.read_bytes for x in on) <= 1.1 * sum(x.read_bytes for x in off)
