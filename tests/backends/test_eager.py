"""What the eager backend promises beyond right answers on the shared cases."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench import memory
from granite_swa_kernels import attention, attention_varlen, attention_with_kvcache, oracle
from granite_swa_kernels.backends.eager import cache, fused, fused_packed, passes
from granite_swa_kernels.backends.problem import Gradients, empty_results
from granite_swa_kernels.ops.arguments import Attention
from granite_swa_kernels.ops.checks import checked_problem
from tests.caches import FP8, cache_call
from tests.support import attend, packed_call, random_call


class LargestTensor(TorchDispatchMode):
    elements = calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls += 1
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def run_directly(call, window):
    """Without the op around it, so that a dispatch mode sees inside."""
    cu = call.options.get("cu_seqlens_q"), call.options.get("cu_seqlens_k")
    options = window and window - 1, 0, None, 0.0, None, "eager"
    problem = checked_problem(Attention(*call.inputs, None, None, *cu, None, None, *options))
    out, lse = empty_results(call.q, call.v)
    passes.forward(problem, out, lse)
    passes.backward(problem, out, lse, call.dout, call.dlse, Gradients.empty(*call.inputs))


@pytest.mark.parametrize("window", [128, None])
def test_memory_is_linear_in_length(window):
    largest = []
    for tokens in (1024, 4096):
        with LargestTensor() as mode:
            run_directly(random_call("cpu", torch.float32, (1, tokens), heads=(2, 1), dim=8), window)
        largest.append(mode.elements)
    assert 0 < largest[1] <= 4 * largest[0]


@pytest.mark.parametrize(("lengths", "window"), [([2048], 128), ([2048], None), ([128] * 16, None)])
def test_little_work_goes_to_hidden_scores(lengths, window):
    call = packed_call("cpu", torch.float32, lengths, dim=8, window=window)
    with FlopCounterMode(display=False) as useful:
        call.run("eager")
    with FlopCounterMode(display=False) as done:
        run_directly(call, window)
    assert useful.get_total_flops() <= done.get_total_flops() < 1.3 * useful.get_total_flops()


def test_short_sequences_share_their_ops():
    """Padding whose positions are all 0 is one sequence a token."""
    with LargestTensor() as mode:
        run_directly(packed_call("cpu", torch.float32, [1, 2, 1, 3] * 250, dim=8), 128)
    assert mode.calls < 3000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"window": 2}, {"causal": False, "softcap": 3.0}], ids=str)
def test_gathered_sequences(options, dtype):
    lengths = [1, 5, 0, 3, 9, 40, 32] * 9, [1, 2, 4, 8, 9, 40, 32] * 9
    packed_call("cpu", dtype, *lengths, before=2, after=3, dim=16, v_dim=8, **options).verify("eager")


@pytest.mark.parametrize("options", [{"window": 3}, {"causal": False, "softcap": 0.7}, {"dropout_p": 0.3}], ids=str)
def test_gradcheck(options):
    def seeded(*inputs):
        torch.manual_seed(1)
        return attend(*inputs, backend="eager", **options)

    call = random_call("cpu", torch.float64, (1, 4), (1, 5), heads=(2, 1), dim=8)
    assert torch.autograd.gradcheck(seeded, [x.double().requires_grad_() for x in call.inputs])


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_options(seed):
    """The kernels cannot afford this: each mix would be a compilation."""
    draw = random.Random(seed)

    def length():
        return draw.choice([0, 1, 2, 5, 17, 70, 150])

    for _ in range(12):
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        options = {
            "heads": draw.choice([(1, 1), (4, 2), (10, 2)]),
            "dim": draw.choice([8, 32]),
            "v_dim": draw.choice([8, 32]),
            "window": draw.choice([None, 1, 2, 7, 40, 128]),
            "causal": draw.random() < 0.7,
            "softcap": draw.choice([None, 3.0]),
        }
        if draw.random() < 0.4:
            count = draw.randint(1, 8)
            q_lengths, k_lengths = ([length() for _ in range(count)] for _ in "qk")
            call = packed_call("cpu", dtype, q_lengths, draw.choice([None, k_lengths]), after=length(), **options)
        else:
            batch, keys = draw.randint(1, 4), length()
            options["key_mask"] = draw.choice([None, torch.rand(batch, keys) < 0.7])
            options["q_offset"] = draw.choice([None, draw.randint(-20, 99), 40 * torch.randint(-1, 2, (batch,))])
            call = random_call("cpu", dtype, (batch, length()), (batch, keys), **options)
        call.replace(sinks=draw.choice([None, call.sinks])).verify("eager")


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("size", [1, 1000])
def test_bfloat16_with_and_without_the_cpus_own_products(native, size, monkeypatch):
    monkeypatch.setattr(passes, "_CPU_HAS_BF16", native)
    call = random_call("cpu", torch.bfloat16, (2, 70), dim=64, window=20, key_mask=torch.rand(2, 70) < 0.8)
    call.q *= size
    lse = call.verify("eager")["lse"]
    exact = oracle.reference(*call.inputs, **call.options)["lse"]
    torch.testing.assert_close(lse.double(), exact, rtol=2e-5, atol=2e-5 * size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys", "window"), [(1, 90, 40), (5, 200, None), (70, 70, 128), (70, 70, 2)])
@pytest.mark.parametrize("with_dlse", [False, True])
def test_a_short_sequence_runs_as_one_fused_block(dtype, queries, keys, window, with_dlse, monkeypatch):
    """The softmax is sharp, so it shows if the two passes round a score differently."""
    ran = []
    kernel = fused.flash
    monkeypatch.setattr(fused, "flash", lambda *args, **options: ran.append(1) or kernel(*args, **options))
    call = random_call("cpu", dtype, (2, queries), (2, keys), dim=72, window=window, scale=0.47)
    (call if with_dlse else call.replace(dlse=None)).verify("eager")
    assert ran == [1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"window": 4}, {"causal": False}, {"causal": False, "window": 4}], ids=str)
@pytest.mark.parametrize("with_dlse", [False, True])
def test_a_few_short_packed_sequences_run_in_the_fused_kernel(dtype, options, with_dlse, monkeypatch):
    ran = []
    monkeypatch.setattr(fused_packed, "flash", lambda *args, **more: ran.append(1) or fused.flash(*args, **more))
    call = packed_call("cpu", dtype, [3, 0, 1, 128, 9, 1], [3, 0, 1, 128, 12, 4], dim=72, scale=0.47, **options)
    (call if with_dlse else call.replace(dlse=None)).verify("eager")
    assert len(ran) == 5


def test_nan_stays_in_its_short_packed_sequence():
    x, cu = torch.randn(9, 2, 8), torch.tensor([0, 3, 4, 9])
    x[3] = torch.nan
    out = attention_varlen(x.requires_grad_(), x, x, cu, cu)
    assert torch.equal(out.isnan(), x.isnan())
    assert torch.equal(torch.autograd.grad(out, x, out)[0].isnan(), x.isnan())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding", [7, 199, 700])
def test_one_query_of_a_padded_batch(dtype, padding):
    """The padding may fill the first block of torch's kernel, or a whole row."""
    for keys in (200, 900):
        key_mask = torch.arange(keys) >= torch.tensor([[0], [padding]])
        random_call("cpu", dtype, (2, 1), (2, keys), dim=16, key_mask=key_mask).replace(dlse=None).verify("eager")


@pytest.mark.parametrize("backend", ["eager", "torch"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 15), (1, 70), (5, 5), (70, 70)])
def test_nan_in_a_query_or_a_sink_shows_in_its_own_rows(queries, keys, causal, backend):
    q, (k, v) = torch.randn(1, queries, 3, 16), torch.randn(2, 1, keys, 1, 16)
    q[0, 0, 0, 0] = torch.nan
    out = attention(q, k, v, torch.tensor([0, torch.nan, 0]), causal=causal, backend=backend)
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[0, 0, 0] = expected[0, :, 1] = True
    assert torch.equal(out.isnan(), expected)


def test_hidden_nan_in_shared_keys_is_not_copied_for_each_sequence():
    q, k = torch.randn(80, 1, 20, 128), torch.randn(1, 4096, 4, 128)
    k[:, :100], shown = torch.nan, (torch.arange(4096) >= 100).expand(80, -1)
    shared = k.expand(80, -1, -1, -1)
    peak = memory.peak(lambda: attention(q, shared, shared, key_mask=shown), "cpu")["peak_mb"] * 1e6
    assert peak < 3 * 2 * k.nbytes  # one sequence's k and v are replaced by the next one's


def test_huge_values_in_hidden_slots_change_nothing():
    call = random_call("cpu", torch.float32, (2, 40), dim=16, key_mask=torch.rand(2, 40) < 0.8)
    call.k[~call.options["key_mask"]] = call.v[~call.options["key_mask"]] = 3e38
    call.check(call.run("eager"))


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 16},
        {"fp8": True},
        {"queries": 9, "window": 70},
        {"ring": True, "window": 64, "slots": 64, "queries": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_read_in_pieces(options, dtype, monkeypatch):
    monkeypatch.setattr(cache, "PIECE", 25 * 2 * 16)
    key_mask = torch.arange(150) >= torch.tensor([[0], [0], [0], [60], [0]])
    cache_call("cpu", dtype, [5, 5, 5, 150, 77], dim=16, key_mask=key_mask, **options).verify("eager")


@pytest.mark.parametrize(("batch", "tokens", "dtype"), [(80, 4096, torch.float32), (1, 65536, FP8)], ids=str)
def test_decoding_takes_bounded_memory(batch, tokens, dtype):
    """Every sequence has the same pages, as with a shared prefix."""
    pool, q = torch.zeros(tokens // 16, 16, 4, 128, dtype=dtype), torch.zeros(batch, 1, 20, 128)
    table = torch.arange(len(pool)).expand(batch, -1)
    assert memory.peak(lambda: attention_with_kvcache(q, pool, pool, tokens, block_table=table), "cpu")["peak_mb"] < 30
