"""`merge_attention`."""

import math

import pytest
import torch

from granite_swa_kernels import merge_attention
from tests.support import assert_identical, attend, packed_call, random_call


def in_shards(q, k, v, sinks=None, **options):
    """Early rows see nothing of the later shards, and with a window, late rows nothing of the earlier ones."""
    offset = k.shape[1] - q.shape[1]
    shards = (slice(0, 30), slice(30, 31), slice(31, None))
    parts = [attend(q, k[:, keys], v[:, keys], q_offset=offset - keys.start, **options) for keys in shards]
    return merge_attention(*zip(*parts, strict=True), sinks)


def random_parts(device="cpu"):
    outs = [torch.randn(2, 3, 4, 8, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3)]
    lses = [torch.randn(2, 4, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3)]
    return outs, lses, torch.randn(4, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("with_sinks", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_shards_merge_to_the_whole(dtype, with_sinks, device):
    """The first five rows see no key at all."""
    call = random_call(device, dtype, (2, 75), (2, 70), dim=32, window=20)
    call = call if with_sinks else call.replace(sinks=None)
    results = call.run("eager", in_shards)
    assert results["out"].dtype == dtype
    call.check(results)


def test_shards_from_every_backend(backend, device, half):
    call = random_call(device, half, (2, 150), window=128)
    call.check(call.run(backend, in_shards))


def test_one_packed_part_gains_the_sink(device):
    def sink_added_later(q, k, v, sinks, **options):
        out, lse = attend(q, k, v, **options)
        return merge_attention([out], [lse], sinks)

    call = packed_call(device, torch.float32, [9, 20], after=2, dim=16)
    call.check(call.run("eager", sink_added_later))


def test_a_part_that_saw_nothing_may_hold_nan():
    outs, lses, sinks = random_parts()
    expected = merge_attention(outs, lses, sinks)
    unused = torch.full_like(outs[0], math.nan).requires_grad_(), torch.full_like(lses[0], -math.inf).requires_grad_()
    results = merge_attention([unused[0], *outs], [unused[1], *lses], sinks)
    torch.testing.assert_close(results, expected)
    assert not any(gradient.any() for gradient in torch.autograd.grad(results[0].sum() + results[1].sum(), unused))


def test_gradcheck():
    outs, lses, sinks = random_parts()
    assert torch.autograd.gradcheck(lambda *x: merge_attention(x[:3], x[3:6], x[6]), (*outs, *lses, sinks))


def test_opcheck(device):
    assert set(torch.library.opcheck(torch.ops.granite_swa.merge_attention, random_parts(device)).values()) == {
        "SUCCESS"
    }


def test_compiled_and_under_autocast(device):
    call = random_call(device, torch.bfloat16, (2, 40), dim=16)
    expected = call.run("eager", in_shards)
    call.check(call.run("eager", torch.compile(in_shards, backend="aot_eager", fullgraph=True, dynamic=True)))
    with torch.autocast(device.type, dtype=torch.bfloat16):
        assert_identical(call.run("eager", in_shards), expected)
