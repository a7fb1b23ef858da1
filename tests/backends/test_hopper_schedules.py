"""How the Hopper kernels share out their work: the full backward's order, and the window kernels beside another."""

import dataclasses

import pytest
import torch

from tests.support import assert_identical, packed_call, random_call

triton = pytest.importorskip("triton")
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402

from granite_swa_kernels.backends.common.arguments import SIZES  # noqa: E402
from granite_swa_kernels.backends.common.visibility import Batching, Sizes  # noqa: E402
from granite_swa_kernels.backends.hopper import backward_order  # noqa: E402
from granite_swa_kernels.backends.hopper.tiles import Call  # noqa: E402
from granite_swa_kernels.backends.problem import UNBOUNDED  # noqa: E402

H100_SMS, KV_HEADS = 132, 4


@gluon.jit(do_not_specialize=[*SIZES, "count"])
def list_items(items, count, batching, batch, heads, q_len, k_len, lo, hi):
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), None)
    for number in range(gl.program_id(0), count, gl.num_programs(0)):
        item = backward_order.item(call, number, heads, count < 0)
        first = item.sequence.k_begin + item.tile * 128
        token = gl.where(first < item.sequence.k_end, item.sequence.batch * k_len + first, -1)
        fields = token, item.head, item.forwards.to(gl.int32), item.heads_outside.to(gl.int32)
        for i in gl.static_range(4):
            gl.store(items + 4 * number + i, fields[i])


def order(simulate, lengths, window=None, packed=False):
    """Each item that is not empty, as (first key through the batch, head, forwards, heads outside)."""
    cu = torch.tensor([0, *lengths]).cumsum(0).int() if packed else None
    tokens = sum(lengths) if packed else lengths[0]
    count = KV_HEADS * (tokens // 128 + len(lengths) + 2 if packed else -(-tokens // 128) * len(lengths))
    items = torch.empty(count, 4, dtype=torch.int32)
    sizes = len(lengths), KV_HEADS, tokens, tokens, 1 - (window or UNBOUNDED), 1
    with simulate():
        list_items[(H100_SMS,)](items, count, Batching(None, None, None, cu, cu), *sizes)
    return [tuple(item) for item in items.tolist() if item[0] >= 0]


@pytest.mark.parametrize(
    ("batch", "length", "window", "together", "alternates", "packed_too"),
    [
        (4, 8192, None, 2, True, True),
        (16, 2048, None, 8, True, False),
        (4, 2048, None, 8, True, False),
        (64, 512, None, 4, False, True),
        *((4, 8192, window, 1, False, True) for window in (256, 1024, 4096)),
    ],
)
def test_the_full_backward_takes_the_fastest_orders_timed(
    simulate, batch, length, window, together, alternates, packed_too
):
    """A packed section cannot span sequences."""
    expected = [
        (head // KV_HEADS * length + key, head % KV_HEADS, alternates and section % 2, window is not None)
        for section in range(batch * KV_HEADS // together)
        for key in range(0, length, 128)
        for head in range(section * together, (section + 1) * together)
    ]
    for packed in [False, True][: 1 + packed_too]:
        assert order(simulate, [length] * batch, window, packed) == expected


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize("lengths", [[2300] * 5, [5400] * 3, [1], [5400, 0, 129, 9000, 1, 2047, 17000]], ids=str)
def test_every_order_has_each_item_once(simulate, lengths, window):
    starts = [sum(lengths[:i]) + key for i, length in enumerate(lengths) for key in range(0, length, 128)]
    for packed in [True, False][: 1 + (len(set(lengths)) == 1)]:
        items = sorted(item[:2] for item in order(simulate, lengths, window, packed))
        assert items == [(start, head) for start in starts for head in range(KV_HEADS)]


@pytest.mark.parametrize(
    ("lengths", "window", "blocks"), [(None, None, 8), (None, None, 16), (None, 200, 3), ([901, 930], None, 8)], ids=str
)
def test_each_order_is_right_and_repeats_dk_and_dv(simulate, device, lengths, window, blocks):
    """Alternating sections, query heads apart, query heads outside, and alternating packed sequences."""
    if lengths:
        call = packed_call(device, torch.bfloat16, lengths, before=3, window=window)
    else:
        call = random_call(device, torch.bfloat16, (1, 901), window=window)
    with simulate(sm_count=blocks):
        expected = call.verify("hopper")
    with simulate(sm_count=blocks, seed=101, early=True):
        results = call.run("hopper")
    call.check({"dq": results["dq"]})
    assert_identical(results, expected | {"dq": results["dq"]})


def test_window_kernels_share_their_work_among_the_free_sms(simulate, device):
    """A block's time goes by its range. The work of a launch tells their number, as each range has a start and an end.

    With 7 of 8 SMs free, each of the 7 blocks has 8/7 of its share, where a late block would have doubled the time.
    """
    call = random_call(device, torch.bfloat16, (1, 3300), heads=(5, 1), window=128)

    def run(blocks, free, **options):
        with simulate(sm_count=blocks, **options) as simulator:
            simulator.target = dataclasses.replace(simulator.target, sm_count=free)
            results = call.run("hopper")
        kernels = [launch for launch in simulator.launches if launch.flops]
        assert [launch.grid[0] for launch in kernels] == [blocks] * 2
        return results, [(launch.flops.total(), launch.wavefronts["tma"]) for launch in kernels]

    (expected, of_eight), (_, of_seven) = run(8, 8), run(7, 7)
    call.check(expected)
    assert all(seven < eight for seven, eight in zip(of_seven, of_eight, strict=True))
    for free, work, options in [(7, of_seven, {"seed": 1}), (7, of_seven, {"seed": 102}), (5, of_eight, {})]:
        results, done = run(8, free, **options)
        assert_identical(results, expected)
        assert done == work
