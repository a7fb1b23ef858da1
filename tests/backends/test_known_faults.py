"""Faults that users have met in other attention kernels, each as a small input whose answer follows from the formula.

Most use the probe `q = 0`, `v = 1`: with a sink `s`, a row that sees `n` keys has `out = n / (n + e^s)` and
`lse = ln(n + e^s)`.
"""

import math
from collections import namedtuple

import pytest
import torch

from granite_swa_kernels import attention_with_kvcache, merge_attention, oracle
from granite_swa_kernels.backends.recording import record
from tests.caches import cache_call
from tests.support import attend, packed_call, poisoned_allocations, random_call


@pytest.fixture
def probe(device, half):
    def make(queries, keys, sink, batch=(1,)):
        q = torch.zeros(*batch, queries, 20, 64, dtype=half, device=device)
        k = torch.randn(*batch, keys, 4, 64, device=device).to(half)
        return q, k, torch.ones_like(k), None if sink is None else torch.full((20,), float(sink), device=device)

    with poisoned_allocations():
        yield make


def assert_near(result, value):
    """To within one rounding of a 16-bit result, and a few of a float32 one."""
    expected = torch.as_tensor(value, dtype=torch.float64, device=result.device).expand_as(result)
    torch.testing.assert_close(result.double(), expected, atol=0, rtol=max(torch.finfo(result.dtype).eps, 1e-6))


@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("window", [128, None])
def test_the_sink_counts_on_every_path(window, queries, backend, probe):
    out, _ = attend(*probe(queries, 64, 5), window=window, backend=backend)
    assert_near(out[:, -1], 64 / (64 + math.exp(5)))


def test_sinks_get_a_gradient_when_nothing_else_does(backend, probe):
    q, k, v, sinks = probe(1, 1, 0)
    attend(q, k, v, sinks.requires_grad_(), backend=backend)[0].sum().backward()
    assert_near(sinks.grad, -16)


def test_the_lse_has_a_gradient(backend, probe):
    q, k, v, sinks = probe(1, 1, 0)
    attend(q, k, v, sinks.requires_grad_(), backend=backend)[1].sum().backward()
    assert_near(sinks.grad, 0.5)


@pytest.mark.parametrize("scale", [None, 1 / 64])
def test_the_sink_counts_once_in_a_long_decode(scale, backend, probe):
    assert_near(attend(*probe(1, 4096, math.log(4096)), scale=scale, backend=backend)[0], 0.5)


def test_the_sink_counts_once_across_shards(backend, probe):
    q, k, v, sinks = probe(1, 128, math.log(128))
    parts = [attend(q, k[:, keys], v[:, keys], backend=backend) for keys in (slice(0, 64), slice(64, 128))]
    out, lse = merge_attention(*zip(*parts, strict=True), sinks)
    assert_near(out, 0.5)
    assert_near(lse, math.log(256))


@pytest.mark.parametrize("sink", [100, 1e4])
@pytest.mark.parametrize(("queries", "window"), [(1, None), (64, 128), (64, None)])
def test_a_large_sink_does_not_overflow(queries, window, sink, backend, probe):
    out, lse = attend(*probe(queries, 64, sink), window=window, backend=backend)
    assert (out.float().abs() < 1e-38).all()
    assert_near(lse, sink)


def matching(call, logit):
    """With `q = k`, each query's own key has about this logit, and takes nearly all its weight."""
    k = call.k.float() * math.sqrt(logit / math.sqrt(call.k.shape[-1]))
    group = call.q.shape[-2] // k.shape[-2]
    return call.replace(q=k.repeat_interleave(group, -2).to(call.q.dtype), k=k.to(call.q.dtype))


@pytest.mark.parametrize("window", [128, None])
def test_huge_scores_keep_their_weights(window, backend, device, half):
    """A fused `x * scale - max` keeps the rounding error of the maximum, or of the LSE, as an exponent."""
    for logit in (200, 1e4, 1e6, 3e9 if half == torch.bfloat16 else 1e7):
        matching(random_call(device, half, (1, 70 if window else 170), window=window), logit).verify(backend)


@pytest.mark.parametrize("splits", [1, 3])
def test_huge_scores_keep_their_weights_in_a_decode(splits, cache_backend, device, half):
    for logit in (1e4, 1e6, 3e9 if half == torch.bfloat16 else 1e7):
        q, k, v, sinks = matching(random_call(device, half, (1, 70)), logit).inputs
        out, lse = attention_with_kvcache(
            q[:, -2:], k, v, 70, sinks=sinks, num_splits=splits, return_lse=True, backend=cache_backend
        )
        oracle.check({"out": out, "lse": lse}, q[:, -2:], k, v, sinks)


def test_the_lse_is_a_natural_logarithm(backend, probe):
    assert_near(attend(*probe(1, 3, 0), backend=backend)[1], math.log(4))


def test_the_window_is_not_one_key_too_wide(backend, probe):
    q, k, v, sinks = probe(10, 10, 0)
    v *= torch.arange(10, device=v.device)[:, None, None]
    assert_near(attend(q, k, v, sinks, window=4, backend=backend)[0][:, -1], 6)


def test_queries_align_with_the_last_keys(backend, probe):
    out, _ = attend(*probe(4, 9, 0), backend=backend)
    assert_near(out.transpose(1, 3), [6 / 7, 7 / 8, 8 / 9, 9 / 10])


@pytest.mark.parametrize("chunks", [[3] + [1] * 6, [4] + [1] * 6, [5] + [1] * 6, [8, 8, 4]], ids=str)
def test_steps_over_a_sliding_cache_equal_one_pass(chunks, backend, device, half):
    """The cache keeps the last `window - 1` tokens."""
    q, k, v, sinks = random_call(device, half, (1, sum(chunks)), dim=64).inputs
    outs, start = [], 0
    for size in chunks:
        new, cached = slice(start, start + size), slice(max(0, start - 3), start + size)
        outs.append(attend(q[:, new], k[:, cached], v[:, cached], sinks, window=4, backend=backend)[0])
        start += size
    oracle.check({"out": torch.cat(outs, dim=1)}, q, k, v, sinks, window=4)


def test_nan_in_unused_slots_changes_nothing(backend, probe):
    q, k, v, sinks = probe(1, 128, 0)
    k[:, 33:] = v[:, 33:] = math.nan
    assert_near(attend(q, k, v, sinks, q_offset=32, backend=backend)[0], 33 / 34)


def test_a_row_may_miss_a_whole_tile(backend, probe):
    assert_near(attend(*probe(256, 256, None), window=4, backend=backend)[0], 1)


def test_rows_past_the_last_packed_sequence_are_zero(backend, probe, device):
    q, k, v, sinks = (x.requires_grad_() for x in probe(10, 10, 0, batch=()))
    cu = torch.tensor([0, 3, 8], dtype=torch.int32, device=device)
    out, _ = attend(q, k, v, sinks, cu_seqlens_q=cu, cu_seqlens_k=cu, backend=backend)
    out.sum().backward()
    assert_near(out.transpose(0, 2), [n / (n + 1) for n in (1, 2, 3, 1, 2, 3, 4, 5, 0, 0)])
    for x in (q, k, v):
        assert not x.grad[8:].any()


@pytest.mark.parametrize("window", [128, None])
def test_rows_in_no_packed_sequence_may_hold_nan(window, backend, device, half):
    call = packed_call(device, half, [70, 50], before=3, after=9, window=window)
    q, dout = call.q.clone(), call.dout.clone()
    for x in (q, dout):
        x[:3] = x[-9:] = math.nan
    call.check(call.replace(q=q, dout=dout).run(backend))


@pytest.mark.parametrize("lengths", [(9, 11, 10), (9, 9, 9), (71, 90, 70)], ids=str)
@pytest.mark.parametrize("window", [128, None])
def test_nan_stays_in_its_packed_sequence(window, lengths, backend, device, half):
    clean = packed_call(device, half, lengths, window=window)
    expected, middle = clean.run(backend), slice(lengths[0], lengths[0] + lengths[1])
    for poisoned, value in (("q", math.nan), ("k", math.nan), ("k", math.inf), ("v", math.inf), ("dout", math.nan)):
        x = getattr(clean, poisoned).clone()
        x[middle, :, 3] = value
        results = clean.replace(**{poisoned: x}).run(backend)
        assert not results["dq"][middle].isfinite().all()
        for name in ("out", "dq", "dk", "dv"):
            for rows in (slice(middle.start), slice(middle.stop, None)):
                assert torch.equal(results[name][rows], expected[name][rows]), (poisoned, name)


@pytest.mark.parametrize(("axis", "window"), [("batch", 128), ("token", 128), ("head", 128), ("token", None)])
def test_offsets_past_32_bits(window, axis, kernel_backend, device, half):
    """Only the pages that the views touch are ever written, so a CPU commits little of the 5 GB."""
    call = random_call(device, half, (3, 20) if axis == "batch" else (1, 270), window=window)
    storage = torch.empty(2**31 + 2**28, dtype=half, device=device)
    views = {}
    for index, name in enumerate(("q", "k", "v", "dout")):
        x = getattr(call, name)
        strides = list(x.stride())
        if axis == "batch":
            strides[0] = 2**30 + 2**20
        elif axis == "token":
            strides[1] = 2**23 - 2**12
        else:
            strides[2] = 2**28 - 2**22
        views[name] = storage.as_strided(x.shape, strides, index * 2**19).copy_(x)
    assert views["q"][-1, -1, -1].storage_offset() > 2**31
    call.check_repeat(call.replace(**views).run(kernel_backend), call.run(kernel_backend), kernel_backend)


@pytest.mark.parametrize("axis", ["batch", "token", "head"])
def test_cache_offsets_past_32_bits(axis, cache_backend, device, half):
    """Past 2^32, where unsigned offsets wrap too. In FP8 that is 5 GB again."""
    call = cache_call(device, half, [530] * (3 if axis == "batch" else 1), fp8=True, heads=(15, 3))
    shape = call.k_cache.shape
    far = 2**31 - 2**10  # a stride that is itself passed in 32 bits
    strides = {"batch": (far, 384, 128, 1), "token": (0, 2**23 - 2**12, 128, 1), "head": (0, 128, far, 1)}[axis]
    call.k_cache = call.k_cache.new_empty(2**32 + 2**28).as_strided(shape, strides).copy_(call.k_cache)
    assert call.k_cache[-1, -1, -1].storage_offset() > 2**32
    call.verify(cache_backend)


def test_splits_of_unequal_weight_beyond_one_round_of_the_merge(cache_backend, device, half):
    cache_call(device, half, [1600], num_splits=100).verify(cache_backend)


def test_the_sink_gradient_sums_more_rows_than_one_round_holds(kernels, device):
    from granite_swa_kernels.backends.common.arguments import empty_statistics, launch_sink_gradient

    lse, sinks = torch.empty(3, 2, 12_001, device=device), -torch.rand(2, device=device)
    stats, dsinks = empty_statistics(lse).uniform_(), torch.empty_like(sinks)
    arguments = namedtuple("Arguments", "lse sinks stats dsinks")(lse, sinks, stats, dsinks)
    record(lambda a: launch_sink_gradient(a.sinks, a.lse, a.stats, a.dsinks), arguments)(arguments)
    lse, delta = stats[:, :, :12_001].double().unbind(-1)
    expected = -(sinks[:, None].exp() / lse.exp2() * delta).sum((0, 2))
    torch.testing.assert_close(dsinks, expected.float(), atol=0, rtol=1e-5)


def test_a_batch_larger_than_a_grid_dimension(backend, runner, probe):
    if backend != "eager" and runner != "gpu":
        pytest.skip("too many blocks to run without a GPU")
    q, k, v, sinks = probe(1, 1, 0, batch=(70_000,))
    out, _ = attend(q, k, v.requires_grad_(), sinks, backend=backend)
    out.backward(torch.ones_like(out))
    assert (out == 0.5).all()
    assert (v.grad == 2.5).all()


def test_new_sizes_compile_nothing(kernel_backend, runner, monkeypatch, device, half):
    if runner == "interpreter":
        pytest.skip("the interpreter does not compile")

    def prefill(batch, tokens, window):
        random_call(device, half, (batch, tokens), heads=(5, 1), window=window).run(kernel_backend)

    def decode(batch, tokens, window):
        call = random_call(device, half, (batch, 1), (batch, tokens), heads=(5, 1))
        attend(*call.inputs, window=window, q_offset=tokens - 1, backend=kernel_backend)

    for window in (128, None):
        prefill(2, 99, window)
        decode(2, 99, window)
    compiled = []
    knobs = pytest.importorskip("triton").knobs
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"]))
    for window in (128, None):
        for batch, tokens in ((1, 100), (1, 128), (16, 17), (1, 257), (1, 300)):
            prefill(batch, tokens, window)
        for tokens in (1, 16, *range(300, 500, 1 if runner == "gpu" else 9), 4096):
            decode(1 + tokens % 2, tokens, window)
    assert compiled == []
