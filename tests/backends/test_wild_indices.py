"""Index tensors are not checked, since that would wait for the device. Whatever they hold, no access is out of bounds.

The simulator raises on an access outside a tensor's storage, on a deadlock and on a race in shared memory.
"""

import copy
import random

import pytest
import torch

from granite_swa_kernels.backends.problem import MAX_OFFSET, MAX_TOKENS
from granite_swa_kernels.flash_attn import flash_attn_with_kvcache
from tests.caches import cache_call
from tests.support import assert_identical, packed_call, padding_mask, random_call


@pytest.fixture(autouse=True)
def _not_interpreted(request, runner):
    if runner == "interpreter" and "triton" in request.node.name:
        pytest.skip("the interpreter would not notice an access out of bounds")


def wild(draw, count, size, dtype, device):
    """Half are valid for an axis of `size`. Of the rest, some would be valid if cut to 32 bits."""
    limits = torch.iinfo(dtype)
    far = [-1, size, size + 1, MAX_TOKENS, 2**30, 2**31 - 1, -(2**31), limits.min, limits.min + 1, limits.max]
    far += [2**31, 2**32 + 1, 1 - 2**32] * (dtype == torch.int64)
    values = [draw.choice([draw.randrange(size), draw.choice(far)]) for _ in range(count)]
    return torch.tensor(values, dtype=dtype, device=device)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("window", "dtype"), [(128, torch.int32), (128, torch.int64), (None, torch.int32)], ids=str)
def test_cu_seqlens(window, dtype, backend, device, half):
    """The results are undefined, but the inputs stay as they were."""
    draw, call = random.Random(0), packed_call(device, half, [170], [260], heads=(5, 1), window=window)
    tensors = dict(enumerate([*call.inputs, call.dout, call.dlse]))
    before = {name: x.clone() for name, x in tensors.items()}
    for count in (1, 2, 2, 3, 3, 4, 5, 8):
        cu = {f"cu_seqlens_{x}": wild(draw, count, len(getattr(call, x)), dtype, device) for x in "qk"}
        call.replace(options=call.options | cu).run(backend)
    for count in range(3, 9):  # all inside the tensors, in no order
        cu = {f"cu_seqlens_{x}": torch.randint(171, (count,), dtype=dtype).to(device) for x in "qk"}
        call.replace(options=call.options | cu).run(backend)
    cu = {name: x.to(dtype).flip(0) for name, x in call.options.items() if name.startswith("cu_")}
    call.replace(options=call.options | cu).run(backend)
    assert_identical(tensors, before)


@pytest.mark.parametrize("window", [128, None])
def test_q_offset(window, backend, device, half):
    offsets = torch.tensor([2**63 - 1, -(2**63), 2**32 + 5, 2**31, 1 - 2**32, 70])
    mask = padding_mask(100, *[(3, 100)] * 6)
    call = random_call(device, half, (6, 20), (6, 100), heads=(5, 1), window=window, key_mask=mask, q_offset=offsets)
    results = call.run(backend)
    call.options["q_offset"].clamp_(-MAX_OFFSET, MAX_OFFSET)
    call.check(results)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_splits": 3, "queries": 3},
        {"ring": True, "window": 40},
        {"ring": True, "window": 40, "queries": 3, "num_splits": 2},
    ],
    ids=["plain", "splits", "ring", "ring-splits"],
)
def test_cache_seqlens_and_block_table(options, dtype, cache_backend, device, half):
    """A sequence whose values are all good gets what it gets beside good ones."""
    if cache_backend == "eager":
        pytest.skip("reads the values, and raises")
    draw = random.Random(0)
    for _ in range(3):
        call = cache_call(device, half, [40] * 4, slots=48, page_size=16, **options)
        lengths, table, pages = wild(draw, 4, 45, dtype, device), call.options["block_table"], len(call.k_cache)
        entries = wild(draw, 12, pages, dtype, device).view_as(table)
        given = table.where((entries >= 0) & (entries < pages), entries)
        lengths[0], given[0] = 40, table[0]
        call.k_cache, call.v_cache = (torch.randn_like(x) for x in (call.k_cache, call.v_cache))
        call.lengths = call.lengths.to(dtype)
        expected = copy.deepcopy(call).run(cache_backend, block_table=table.to(dtype))[0]
        call.lengths = lengths
        assert torch.equal(call.run(cache_backend, block_table=given)[0][0], expected[0])
        call.run(cache_backend, block_table=entries)  # sequences now share pages, so the results are undefined


def test_cache_leftpad(device, half):
    call = cache_call(device, half, [0] * 4, slots=32, dim=64)
    padding, new = torch.tensor([-(2**63), 0, 33, 2**63 - 1], device=device), (call.options["k"], call.options["v"])
    out = flash_attn_with_kvcache(*call.inputs[:3], *new, cache_seqlens=0, cache_leftpad=padding)
    assert torch.equal(out, new[1].repeat_interleave(5, 2).masked_fill((padding > 0)[:, None, None, None], 0))


@pytest.mark.sanitizer
@pytest.mark.parametrize("window", [128, None])
def test_cu_seqlens_on_a_cache(window, cache_backend, device, half):
    """Every row has one owner, so each is written, and two runs agree."""
    if cache_backend == "eager":
        pytest.skip("reads the values, and raises")
    draw = random.Random(0)
    call = cache_call(device, half, [40, 300, 0, 9], [1, 70, 3, 40], slots=1024, page_size=16, window=window)
    call.k_cache, call.v_cache = (torch.randn_like(x) for x in (call.k_cache, call.v_cache))
    for _ in range(6):
        cu = wild(draw, 5, len(call.q), torch.int32, device)
        first, second = (
            call.run(cache_backend, cu_seqlens_q=cu, out=torch.full_like(call.q, fill))[0] for fill in (7, 8)
        )
        torch.testing.assert_close(first, second, atol=0, rtol=0, equal_nan=True)
