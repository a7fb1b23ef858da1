"""`attention_with_kvcache` on every backend."""

import contextlib
import copy
import math

import pytest
import torch

from granite_swa_kernels import attention, attention_with_kvcache
from tests.caches import FP8, assert_faulty, bits, cache_call
from tests.support import padding_mask

RAGGED = [0, 1, 127, 128, 333]
CASES = {
    "full": {},
    "window": {"window": 128},
    "window of one": {"window": 1},
    "no append": {"new": 0},
    "splits": {"num_splits": 3},
    "more splits than tiles": {"num_splits": 40, "window": 200},
    "ring": {"ring": True, "window": 128, "slots": 128},
    "ring of the old tokens alone": {"ring": True, "window": 128, "slots": 127},
    "roomy ring, no append": {"ring": True, "window": 50, "slots": 77, "new": 0, "queries": 3},
    "ring, 3 tokens": {"ring": True, "window": 128, "slots": 128, "queries": 3},
    "ring, 3 tokens, splits": {"ring": True, "window": 128, "slots": 128, "queries": 3, "num_splits": 2},
    "ring, 6 tokens": {"ring": True, "window": 128, "slots": 128, "queries": 6},
    "ring, 16 tokens": {"ring": True, "window": 128, "slots": 128, "queries": 16},
    "ring, more tokens than slots": {"ring": True, "window": 24, "slots": 24, "queries": 70},
    "12 tokens, splits": {"queries": 12, "num_splits": 2},
    "70 tokens": {"queries": 70},
    "more queries than tokens": {"queries": 3, "new": 1},
    "more tokens than queries": {"queries": 2, "new": 40, "window": 17},
    "pages of 16": {"page_size": 16},
    "pages of 23": {"page_size": 23, "queries": 3, "num_splits": 2},
    "paged ring": {"page_size": 16, "ring": True, "window": 40, "slots": 48, "queries": 3},
    "scale": {"scale": 1 / 128},
    "negative scale": {"scale": -0.1},
    "softcap": {"softcap": 2.0},
    "fp8": {"fp8": True, "num_splits": 2},
    "fp8 ring": {"fp8": True, "ring": True, "window": 128, "slots": 128, "queries": 3},
    "fp8 pages": {"fp8": True, "page_size": 16, "queries": 16, "dim": 64},
    "64/8 heads": {"heads": (16, 2), "dim": 64, "queries": 2},
    "odd head dims": {"heads": (3, 3), "dim": 72, "v_dim": 40},
}


@pytest.mark.parametrize("case", CASES)
def test_against_the_oracle(cache_backend, device, half, case):
    cache_call(device, half, RAGGED, **CASES[case]).verify(cache_backend)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"queries": 2}),
        (torch.float16, {"fp8": True, "dim": 80}),
        (torch.float16, {"dim": 256}),
        (torch.float32, {"dim": 64, "queries": 9, "num_splits": 2}),
    ],
)
def test_other_dtypes(cache_backend, device, dtype, options):
    cache_call(device, dtype, [5, 150], **options).verify(cache_backend)


@pytest.mark.sanitizer
def test_each_kernel_once(cache_backend, device, half):
    """Attention, the merge of splits and the separate append, for compute-sanitizer."""
    cache_call(device, half, [300, 7], 3, page_size=16, ring=True, window=128, slots=128, num_splits=2).verify(
        cache_backend
    )


def test_float64(device):
    cache_call(device, torch.float64, [5, 150], 2, page_size=16).verify("auto")


@pytest.mark.parametrize("options", [{}, {"ring": True, "window": 64, "slots": 64, "queries": 3}])
def test_key_mask_goes_by_token(cache_backend, device, half, options):
    key_mask = padding_mask(180, (0, 180), (150, 180), (0, 160), (0, 0))
    key_mask[0, 1::3] = False
    cache_call(device, half, [179, 170, 200, 100], key_mask=key_mask, **options).verify(cache_backend)


@pytest.mark.parametrize("num_splits", [1, 2])
def test_without_sinks_a_row_with_no_key_is_zero(cache_backend, device, half, num_splits):
    call = cache_call(device, half, [0, 40], new=0, num_splits=num_splits)
    call.sinks = None
    out, lse = call.verify(cache_backend)
    assert not out[0].any()
    assert lse[0].isneginf().all()


@pytest.mark.parametrize("num_splits", [None, 1, 2, 7, 256])
def test_the_sink_counts_once(cache_backend, device, half, num_splits):
    q, v = torch.zeros(1, 1, 5, 128, dtype=half, device=device), torch.ones(1, 4096, 1, 128, dtype=half, device=device)
    sinks = torch.full((5,), math.log(4096), device=device)
    options = {"num_splits": num_splits, "backend": cache_backend, "return_lse": True}
    out, lse = attention_with_kvcache(q, v, v, 4096, sinks, **options)
    assert (out == 0.5).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8192)))


def test_more_splits_than_the_merge_loads_at_once(cache_backend, device, half):
    cache_call(device, half, [1190, 600], 2, num_splits=75).verify(cache_backend)


@pytest.mark.parametrize("sink", [100.0, -100.0, 3e38, -math.inf])
def test_extreme_sinks_and_logits(cache_backend, device, half, sink):
    call = cache_call(device, half, [0, 200], num_splits=2, scale=3.0)
    call.sinks.fill_(sink)
    call.verify(cache_backend)


def test_steps_equal_one_pass(cache_backend, device, half):
    """A ring fills and wraps, in chunks of several sizes."""
    call = cache_call(device, half, [0, 0], 20, window=4)
    q, k, v = call.q, call.options["k"], call.options["v"]
    caches = [k.new_full((2, 4, 2, 128), math.nan) for _ in "kv"]
    length, results = torch.zeros((), dtype=torch.long, device=device), []
    for q_, k_, v_ in zip(*(x.split([3, 1, 1, 8, 1, 3, 3], 1) for x in (q, k, v)), strict=True):
        options = {"ring": True, "window": 4, "return_lse": True, "backend": cache_backend}
        results.append(attention_with_kvcache(q_, *caches, length, call.sinks, k=k_, v=v_, **options))
        length += q_.shape[1]
    call.k_cache, call.v_cache, call.after = *caches, [k[:, 16:], v[:, 16:]]
    call.check(torch.cat([out for out, _ in results], 1), torch.cat([lse for _, lse in results], 2))


@pytest.mark.parametrize("options", [{}, {"page_size": 16, "num_splits": 2}], ids=str)
def test_a_length_that_the_cache_cannot_hold(cache_backend, device, half, options):
    call = cache_call(device, half, [7, 3, 3, 3, 3, 3, 31], slots=32, **options)
    fresh = copy.deepcopy(call)
    expected = fresh.verify(cache_backend)
    call.lengths = torch.tensor([7, -1, -(2**40), 32, 33, 2**32 + 5, 31], device=device)
    before, bad, good = call.k_cache.clone(), slice(1, 6), [0, 6]
    if results := assert_faulty(call, cache_backend, bad, "cache_seqlens must be from 0 to 32, less the 1 new .* -1"):
        assert all(torch.equal(x[good], y[good]) for x, y in zip(results, expected, strict=True))
        rows = call.options["block_table"][bad].flatten() if options else bad
        fresh.k_cache[rows] = before[rows]
        assert torch.equal(bits(call.k_cache), bits(fresh.k_cache))


@pytest.mark.parametrize("num_splits", [1, 2])
def test_a_page_past_the_pool(cache_backend, device, half, num_splits):
    """One that is read, one that is only appended to, and two that the call does not use."""
    call = cache_call(device, half, [40, 32, 40], slots=64, page_size=16, window=20, num_splits=num_splits)
    table = call.options["block_table"].long()
    expected = copy.deepcopy(call).verify(cache_backend, block_table=table)
    table[2, 0] = table[2, 3] = 99
    assert torch.equal(copy.deepcopy(call).run(cache_backend, block_table=table)[0], expected[0])
    table[0, 1], table[1, 2] = len(call.k_cache), 2**32 + 1
    if results := assert_faulty(call, cache_backend, [0, 1], "names page 14, and the cache has 14", block_table=table):
        assert torch.equal(results[0][2], expected[0][2])


@pytest.mark.parametrize("page", [-1, -(2**32)])
def test_a_negative_page_is_neither_seen_nor_written(cache_backend, device, half, page):
    call = cache_call(device, half, [40, 40], slots=48, page_size=16)
    table = call.options["block_table"].long()
    for cache, expected in zip((call.k_cache, call.v_cache), call.after, strict=True):
        expected[table[1, 2]] = cache[table[1, 2]]
    call.histories[0][0][:16] = call.histories[1][0][32:] = math.nan
    table[0, 0] = table[1, 2] = page
    call.verify(cache_backend, block_table=table)


def test_fp8_rounds_and_saturates_as_torch_does(cache_backend, device):
    """Every float16 value is appended."""
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    k = values.nan_to_num(0, math.inf, -math.inf).view(1, 512, 1, 128)
    caches = [torch.zeros(1, 512, 1, 128, device=device).to(FP8) for _ in "kv"]
    q = k.new_zeros(1, 1, 5, 128)
    attention_with_kvcache(q, *caches, 0, k=k, v=k, v_scale=3.0, window=1, backend=cache_backend)
    for cache, scale in zip(caches, (1.0, 3.0), strict=True):
        assert torch.equal(bits(cache), bits((k.float() / q.new_tensor([scale]).float()).clamp(-448, 448).to(FP8)))


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", torch.bfloat16), ("sm_80", torch.float16)])
def test_every_fp8_value_is_read_back_and_nan_is_nan(cache_backend, runner, device, arch, dtype):
    """Before sm_89, the kernels widen FP8 by hand."""
    dtype = torch.float16 if runner == "interpreter" else dtype
    k, v = torch.full((2, 4, 1, 1, 128), 0x7E, dtype=torch.uint8, device=device)  # 448
    k[1, ..., 5], v[2:] = 0x7F, torch.arange(256).view(2, 1, 1, 128)
    q = torch.zeros(4, 1, 5, 128, dtype=dtype, device=device)
    with pytest.importorskip("ptxsim").device(arch) if runner == "ptxsim" else contextlib.nullcontext():
        out = attention_with_kvcache(q, k.view(FP8), v.view(FP8), 1, backend=cache_backend)
    expected = v.view(FP8).to(dtype).expand_as(out).clone()
    expected[1] = math.nan
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_fp8_beside_bfloat16_queries_of_any_size(cache_backend, runner, device, arch):
    """The kernels multiply in float16, whose range is far narrower."""
    if runner == "interpreter":
        pytest.skip("needs bfloat16")
    for power in (-70, 0, 70):
        call = cache_call(device, torch.bfloat16, [5, 200], fp8=True, scale=0.1 * 2.0**-power)
        call.q *= 2.0**power
        call.q[0, 0, 0], call.q[1, 0, 1] = 0, call.q[1, 0, 1] * 2**-20
        with pytest.importorskip("ptxsim").device(arch) if runner == "ptxsim" else contextlib.nullcontext():
            call.verify(cache_backend)


def _heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _every_other(x):
    return torch.stack([x, x], -1)[..., 1]


@pytest.mark.parametrize("layout", [_heads_first, _every_other])
def test_strides(cache_backend, device, half, layout):
    call = cache_call(device, half, [3, 50], 2, page_size=16, key_mask=padding_mask(30, (2, 30), (9, 20)))
    call.q, call.k_cache, call.options["v"] = layout(call.q), layout(call.k_cache), layout(call.options["v"])
    call.lengths, call.sinks = _every_other(call.lengths), _every_other(call.sinks.to(half))
    call.options |= {name: call.options[name].mT.contiguous().mT for name in ("block_table", "key_mask")}
    call.verify(cache_backend)


@pytest.mark.parametrize(("batch", "queries"), [(0, 1), (2, 0)])
def test_empty_calls_still_append(cache_backend, device, half, batch, queries):
    q, k = (torch.ones(batch, n, h, 128, dtype=half, device=device) for n, h in ((queries, 10), (1, 2)))
    caches = [k.new_zeros(batch, 4, 2, 128) for _ in "kv"]
    assert attention_with_kvcache(q, *caches, 2, k=k, v=k, backend=cache_backend).shape == q.shape
    assert all(torch.equal(cache[:, 2:3], k) and cache.sum() == k.sum() for cache in caches)


def test_no_queries_need_no_page(cache_backend, device, half):
    call = cache_call(device, half, [40], 0, slots=48, page_size=16)
    assert call.run(cache_backend, block_table=call.options["block_table"] + 99)[0].shape == call.q.shape


def test_offsets_past_32_bits(cache_backend, device, half):
    call = cache_call(device, half, [9, 20], slots=24)
    storage = call.k_cache.new_empty(2**31 + 24 * 256)
    call.k_cache = storage.as_strided(call.k_cache.shape, (2**31, 256, 128, 1)).copy_(call.k_cache)
    call.verify(cache_backend)


def test_a_ring_far_into_a_sequence(cache_backend, device, half):
    call = cache_call(device, half, [200, 255], 2, ring=True, window=128, slots=128)
    call.lengths += 2**27
    call.verify(cache_backend)


def test_equals_attention_on_the_cpu():
    call = cache_call("cpu", torch.float32, [50, 50], 4, window=16)
    k, v = (torch.stack(x) for x in zip(*call.histories, strict=True))
    torch.testing.assert_close(call.run("auto")[0], attention(call.q, k, v, call.sinks, window=16))
