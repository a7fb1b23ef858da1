"""Packed queries, ragged lengths and prefill chunks on a cache: what a serving engine sends."""

import copy
import math
import random

import pytest
import torch

from tests.caches import assert_faulty, bits, cache_call

DECODES = {"lengths": [0, 127, 50, 1333, 128, 7], "queries": [1, 1, 0, 4, 1, 13]}
MIXED = {"lengths": [0, 127, 50, 700, 128, 300], "queries": [70, 1, 0, 4, 1, 133]}
CASES = {
    "decodes": DECODES | {"padding": (0, 9)},
    "decodes, window": DECODES | {"window": 128, "padding": (2, 1)},
    "decodes, splits": DECODES | {"num_splits": 2},
    "decodes, wide window": DECODES | {"window": 600},
    "mixed": MIXED | {"padding": (3, 40)},
    "mixed, window": MIXED | {"window": 128},
    "mixed, short window": MIXED | {"window": 20},
    "mixed, ring": MIXED | {"ring": True, "window": 30, "slots": 32},
    "mixed, fp8, no append": MIXED | {"fp8": True, "new": 0, "lengths": [70, 127, 50, 700, 128, 300]},
    "more queries than tokens": MIXED | {"fp8": True, "new": 0},
    "dense, ragged": {"lengths": [5, 1500, 0, 700]},
    "dense, ragged, 4 tokens": {"lengths": [5, 1500, 0, 700], "queries": 4},
    "dense chunks, pages of 23": {"lengths": [0, 333], "queries": 150, "page_size": 23},
    "dense chunks, contiguous": {"lengths": [0, 333], "queries": 150, "page_size": None},
    "dense chunks, window, contiguous": {"lengths": [0, 333], "queries": 150, "window": 128, "page_size": None},
}


def serving_call(device, dtype, **options):
    return cache_call(device, dtype, **{"page_size": 16} | options)


@pytest.mark.parametrize("case", CASES)
def test_against_the_oracle(serving_backend, device, half, case):
    serving_call(device, half, **CASES[case]).verify(serving_backend)


@pytest.fixture
def cutting(serving_backend, runner):
    """Gives the simulator enough SMs for a small call's tiles to be cut, and checks that some were."""
    if serving_backend == "eager" or runner != "ptxsim":
        yield serving_backend
        return
    with pytest.importorskip("ptxsim").device("sm_90", sm_count=64) as simulator:
        yield serving_backend
    if simulator.launches:  # else the backend refused the call
        assert [x.name.removeprefix("full_") for x in simulator.launches[-2:]] == ["forward", "combine"]
        assert simulator.launches[-1].written_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [1500, 0, 9, 700], "queries": [33, 70, 1, 140], "padding": (0, 5)},
        {"lengths": [2000, 1300], "queries": [200, 40], "window": 1100},
        {"lengths": [1300, 40], "queries": 70, "page_size": None},
        {"lengths": [1400], "queries": [70], "fp8": True, "new": 0},
    ],
    ids=["packed", "window", "dense", "fp8"],
)
def test_chunks_that_are_cut(cutting, device, half, options):
    serving_call(device, half, **options).verify(cutting)


@pytest.mark.parametrize("page", [-1, 2**31 - 1])
def test_an_absent_or_a_bad_page_in_a_chunk_that_is_cut(cutting, device, half, page):
    call = serving_call(device, half, lengths=[1500, 1100], queries=[70, 40])
    call.options["block_table"][0, 20] = page
    if page < 0:
        call.histories[0][0][20 * 16 : 21 * 16] = math.nan
        call.verify(cutting)
    elif results := assert_faulty(call, cutting, rows_of(call, 0), "names page"):
        assert results[0][rows_of(call, 1)].isfinite().all()


@pytest.mark.parametrize("window", [128, None])
def test_drawn_mixes(serving_backend, device, half, window):
    draw = random.Random(0)
    for _ in range(4):
        queries = [draw.choice([0, 1, 1, 1, 3, 7, 32, 33, 90]) for _ in range(draw.randrange(1, 7))]
        lengths = [draw.choice([0, 15, 16, draw.randrange(900)]) for _ in queries]
        options = {"window": window, "padding": (0, draw.choice([1, 40])), "slots": 1024}
        serving_call(device, half, lengths=lengths, queries=queries, **options).verify(serving_backend)


@pytest.mark.parametrize("window", [128, None])
def test_more_sequences_than_a_kernel_looks_at_at_once(serving_backend, device, half, window):
    queries = [0] * 600
    queries[3], queries[255], queries[256], queries[510], queries[511], queries[598] = 1, 14, 40, 2, 50, 9
    call = serving_call(device, half, lengths=[20] * 600, queries=queries, window=window, heads=(5, 1), slots=80)
    call.verify(serving_backend, block_table=call.options["block_table"].repeat(1, 8))


@pytest.mark.parametrize("case", ["decodes, window", "mixed", "mixed, window"])
def test_what_is_not_needed_may_hold_anything(serving_backend, device, half, case):
    """An empty request's length and pages, and the pages behind a window."""
    call = serving_call(device, half, **CASES[case])
    call.lengths[2], table = -7, call.options["block_table"]
    table[2] = 2**31 - 1
    if "window" in call.options:
        table[3, : (call.lengths[3] - 127) // 16] = table[5, : max(call.lengths[5] - 127, 0) // 16] = 2**31 - 1
    call.verify(serving_backend)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0)], ids=str)
def test_keys_and_values_side_by_side_in_any_order(serving_backend, device, half, order, monkeypatch):
    """vLLM's caches, `[pages, heads, page size, 2 * D]` with the first three axes in any order in memory."""
    call = serving_call(device, half, **CASES["mixed, window"])
    both = torch.cat([call.k_cache, call.v_cache], 3).transpose(1, 2).permute(*order, 3).contiguous()
    if order[0] == 2:  # as far apart as a page's tokens are in a pool of 16,384 pages
        both = both.new_empty_strided(both.shape, (2**23, *both.stride()[1:])).copy_(both)
    call.k_cache, call.v_cache = both.permute(*map(order.index, range(3)), 3).transpose(1, 2).chunk(2, 3)
    out = call.q.new_empty(len(call.q), 2, *call.q.shape[1:])[:, 1]
    with monkeypatch.context() as patch:
        if serving_backend != "eager":
            patch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("copied"))
        results = call.run(serving_backend, out=out)
    call.check(*results)


def test_an_out_that_kernels_cannot_write(serving_backend, device, half):
    call = serving_call(device, half, **CASES["decodes"])
    out = torch.empty_like(call.q.mT, memory_format=torch.contiguous_format).mT
    assert call.verify(serving_backend, out=out)[0] is out


@pytest.mark.parametrize(("queries", "padding"), [([0, 0], 0), ([0, 0], 3), ([], 3), ([], 300)])
def test_no_queries(serving_backend, device, half, queries, padding):
    call = serving_call(device, half, lengths=[5, 5], queries=[0, 0], padding=(0, padding), window=128)
    call.lengths, table = call.lengths[: len(queries)], call.options["block_table"][: len(queries)]
    out, lse = call.run(
        serving_backend, block_table=table, cu_seqlens_q=call.options["cu_seqlens_q"][: len(queries) + 1]
    )
    assert torch.equal(out, torch.zeros_like(call.q))
    torch.testing.assert_close(lse, call.sinks[:, None].expand_as(lse))
    if not queries:  # a cache without pages then has no elements
        call.k_cache, call.v_cache = call.k_cache[:0], call.v_cache[:0]
        assert not call.run(serving_backend, block_table=None, cu_seqlens_q=table.new_zeros(1))[0].any()


@pytest.mark.parametrize("case", ["mixed", "mixed, window"])
def test_absent_pages_of_a_chunk(serving_backend, device, half, case):
    """They hide what a key mask hides."""
    call = serving_call(device, half, **CASES[case])
    table, key_mask = call.options["block_table"].clone(), torch.ones(6, 800, dtype=torch.bool, device=device)
    table[5, 17:21], key_mask[5, 17 * 16 : 21 * 16] = -1, False
    expected = copy.deepcopy(call).run("eager", key_mask=key_mask)
    torch.testing.assert_close(call.run(serving_backend, block_table=table), expected, atol=0.02, rtol=0.02)


def rows_of(call, *sequences):
    cu = call.options["cu_seqlens_q"].tolist()
    return [row for sequence in sequences for row in range(cu[sequence], cu[sequence + 1])]


def assert_only_faulty(call, backend, bad, message, **options):
    """The other sequences get what they get beside good ones, up to the order of their sums."""
    rows = rows_of(call, *bad)
    if results := assert_faulty(call, backend, rows, message, **options):
        results[0][rows] = call.expected[rows] = 0
        torch.testing.assert_close(results[0], call.expected, atol=0.01, rtol=0.01)


@pytest.fixture(params=["decodes, window", "mixed", "mixed, window"])
def faulty(request, device, half):
    call = serving_call(device, half, **CASES[request.param])
    call.expected = copy.deepcopy(call).run("eager")[0]
    return call


def test_bad_lengths(faulty, serving_backend):
    before, table = faulty.k_cache.clone(), faulty.options["block_table"][[1, 5]]
    faulty.lengths[1], faulty.lengths[5] = -1, 16 * table.shape[1] - 5
    assert_only_faulty(faulty, serving_backend, [1, 5], "cache_seqlens must be from 0")
    assert torch.equal(bits(faulty.k_cache[table]), bits(before[table]))


def test_pages_past_the_pool(faulty, serving_backend):
    table = faulty.options["block_table"]
    table[1, 3] = table[5, faulty.lengths[5] // 16] = len(faulty.k_cache)
    assert_only_faulty(faulty, serving_backend, [1, 5], "names page")


@pytest.mark.parametrize(("entry", "value", "bad"), [(4, 2**31 - 1, [3, 4]), (1, -3, [0, 1]), (5, 1, [4, 5])])
def test_bad_boundaries(faulty, serving_backend, entry, value, bad):
    cu = faulty.options["cu_seqlens_q"].clone()
    cu[entry] = value
    assert_only_faulty(faulty, serving_backend, bad, "cu_seqlens_q must rise", cu_seqlens_q=cu)


def test_a_last_boundary_that_falls_leaves_no_row_zero(faulty, serving_backend):
    """The rows after it would otherwise pass for padding."""
    cu = faulty.options["cu_seqlens_q"].clone()
    cu[6] = 1
    assert_faulty(faulty, serving_backend, slice(cu[5], None), "cu_seqlens_q must rise", cu_seqlens_q=cu)


def test_a_ring_that_has_lost_a_visible_token(serving_backend, device, half):
    options = {"ring": True, "window": 30, "slots": 32, "new": 0}
    call = serving_call(device, half, lengths=[90, 90, 20], queries=[3, 4, 9], **options)
    if results := assert_faulty(call, serving_backend, rows_of(call, 1), "a ring needs 33 slots"):
        assert math.isfinite(results[0][rows_of(call, 0, 2)].sum())
