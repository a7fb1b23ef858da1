"""`context_parallel_attention` against the oracle on the whole sequence."""

import math
import random

import pytest
import torch
import torch.distributed as dist

from granite_swa_kernels import attention
from granite_swa_kernels.distributed import Sharding, context_parallel_attention
from granite_swa_kernels.ops import attention as ops
from tests.support import random_call

from . import ranks


def run_shard(call, sharding, group=None, **options):
    """This rank's `out` and gradients."""
    q, k, v, dout = (sharding.select(x, dist.get_rank(group)) for x in (call.q, call.k, call.v, call.dout))
    leaves = {"dq": q, "dk": k, "dv": v} | ({} if call.sinks is None else {"dsinks": call.sinks.clone()})
    out = context_parallel_attention(
        *(x.requires_grad_() for x in leaves.values()), group=group, **{"sharding": sharding, **call.options, **options}
    )
    return {"out": out, **dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), dout), strict=True))}


def run_whole(call, layout, group=None, **options):
    return {
        name: sum(ranks.gathered(x, group)) if name == "dsinks" else ranks.whole(layout, x, group)
        for name, x in run_shard(call, layout, group, **options).items()
    }


def small_call(tokens, batch=1, dtype=torch.float64, **options):
    return random_call("cpu", dtype, (batch, tokens), heads=(4, 2), dim=16, **options).replace(dlse=None)


def verify(call, sharding, group=None):
    call = call.replace(
        sinks=None if call.sinks is None else call.sinks.to(torch.promote_types(call.q.dtype, torch.float32))
    )
    results = run_whole(call, sharding, group)
    if sharding.packed:
        cu = torch.tensor(sharding.borders)
        call = call.replace(q=call.q[0], k=call.k[0], v=call.v[0], dout=call.dout[0])
        call.options = call.options | {"cu_seqlens_q": cu, "cu_seqlens_k": cu}
        results = {name: x if name == "dsinks" else x[0] for name, x in results.items()}
    call.check(results)


def drawn_cases(count, group=None):
    size, draw = dist.get_world_size(group), random.Random(0)
    for case in range(count):
        tokens = draw.choice([1, size + 1, 23, 61, 96])
        packed = case % 2 and [0, *sorted(draw.choices(range(tokens + 1), k=draw.choice([0, 1, 3, 12]))), tokens]
        cuts = [0, *sorted(draw.choices(range(tokens + 1), k=size - 1)), tokens]
        sharding = Sharding.contiguous(torch.tensor(cuts).diff().tolist(), packed or None)
        if case // 2 % 2:
            sharding = Sharding.balanced(tokens, size, packed or None)
        batch = 1 if packed else draw.choice([1, 2])
        options = {"window": draw.choice([None, None, None, 1, 2, 7, 40, 1000]), "scale": draw.choice([None, 0.7])}
        if draw.random() < 0.2:
            options["softcap"] = 2.0
        if not packed and draw.random() < 0.5:
            options["key_mask"] = torch.rand(batch, tokens) < draw.choice([0.1, 0.8])
        call = small_call(tokens, batch, v_dim=draw.choice([16, 8]), **options)
        if "key_mask" in options:
            call.k[~options["key_mask"]], call.v[~options["key_mask"]] = math.nan, math.nan
        try:
            verify(call if draw.random() < 0.7 else call.replace(sinks=None), sharding, group)
        except AssertionError as error:
            raise AssertionError(f"case {case}: {sharding}, {options}: {error}") from error


def other_dtypes():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for window in (None, 40):
            verify(small_call(131, 2, dtype, window=window), Sharding.balanced(131, dist.get_world_size()))


def every_case():
    drawn_cases(48)
    other_dtypes()


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_results_are_those_of_one_process(size):
    ranks.run(size, every_case)


def subgroups():
    for members in ([[0, 2], [1, 3]], [[0], [1, 2, 3]]):
        drawn_cases(8, dist.new_subgroups_by_enumeration(members)[0])


def test_groups_whose_ranks_are_not_the_global_ones():
    ranks.run(4, subgroups)


def ways_to_call():
    rank, sharding = dist.get_rank(), Sharding.contiguous([9, 0, 2, 20])
    for window in (None, 6):
        call = small_call(31, 2, torch.float32, window=window)
        expected = run_shard(call, sharding)
        q, k, v = (sharding.select(x, rank) for x in call.inputs[:3])
        inputs = q, k, v, call.sinks

        # The sink's gradient is that of this rank's queries alone.
        own = torch.zeros_like(call.dout)
        for chunk in sharding.chunks[rank]:
            own[:, chunk] = call.dout[:, chunk]
        torch.testing.assert_close(expected["dsinks"], call.replace(dout=own).run("eager")["dsinks"])

        torch.testing.assert_close(run_shard(call, sharding, check=False), expected, rtol=0, atol=0)
        with torch.inference_mode():  # and without a sharding: the lengths are exchanged
            assert torch.equal(context_parallel_attention(*inputs, window=window), expected["out"])
        strided = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
        torch.testing.assert_close(context_parallel_attention(*strided, call.sinks, window=window), expected["out"])
        with torch.autocast("cpu", torch.bfloat16):
            mixed = context_parallel_attention(q, k, v.bfloat16(), call.sinks, window=window)
        halves = [x.bfloat16() for x in (q, k, v)]
        assert torch.equal(mixed, context_parallel_attention(*halves, call.sinks, window=window))

        for index, name in enumerate(("dq", "dk", "dv", "dsinks")):  # the other three are frozen
            leaves = [x.clone().requires_grad_(i == index) for i, x in enumerate(inputs)]
            context_parallel_attention(*leaves, window=window).backward(sharding.select(call.dout, rank))
            assert torch.equal(leaves[index].grad, expected[name])

        # out is linear in v, so this holds only if both passes drop the same weights.
        dropped = run_whole(call, sharding, dropout_p=0.5)
        torch.testing.assert_close((dropped["out"] * call.dout).sum(), (dropped["dv"] * call.v).sum())
        assert not torch.allclose(dropped["out"], attention(*call.inputs, window=window), atol=0.1)


def test_ways_to_call_it():
    ranks.run(4, ways_to_call)


def disagreements():
    odd, size = dist.get_rank() == 1, dist.get_world_size()
    call, sharding = small_call(8), Sharding.balanced(8 * size, size)
    good = dict(zip(("q", "k", "v", "sinks"), call.inputs, strict=True), window=4, sharding=sharding)
    q, k, v = call.inputs[:3]
    for changes, message in [
        ({"q": q.repeat(2, 1, 1, 1), "k": k.repeat(2, 1, 1, 1), "v": v.repeat(2, 1, 1, 1)}, "agree on q's shape"),
        ({"k": k[:, :, :1], "v": v[:, :, :1]}, r"k's shape: rank 0 has \[1, tokens, 2, 16\], and rank 1 has \[1, t"),
        ({"v": v[..., :8]}, "agree on v's shape"),
        ({"q": q.float(), "k": k.float(), "v": v.float()}, "agree on the dtype"),
        ({"window": None}, "agree on window"),
        ({"scale": 0.5}, "agree on scale"),
        ({"sinks": None}, "whether there are sinks"),
        ({"k": k.clone().requires_grad_()}, "what needs a gradient"),
        ({"sharding": None}, "agree on the sharding"),
        ({"sharding": Sharding.balanced(8 * size, size, [0, 3, 8 * size])}, "agree on the sharding"),
        ({"key_mask": torch.ones(1, 8 * size, dtype=torch.bool)}, "key_mask's shape"),
        ({"sinks": torch.full_like(call.sinks, 7)}, "the sinks' values"),
        # Faults that the odd rank finds alone.
        ({"q": q[:, :7], "k": k[:, :7], "v": v[:, :7]}, "gives rank 1 8 tokens, but its q has 7"),
        ({"q": q[:, :7]}, "must hold the same tokens"),
        ({"q": q[0]}, "q must be"),
        ({"k": None}, "k must be a tensor"),
        ({"sinks": call.sinks[:2]}, "sinks must have shape"),
        ({"window": 0}, "must be at least 1"),
        ({"backend": "fast"}, "backend must be one of"),
        ({"sharding": Sharding.balanced(8, 1)}, "the sharding is for 1 ranks"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            context_parallel_attention(**good | (changes if odd else {}))
    with pytest.raises(ValueError, match="agree on key_mask's values"):
        context_parallel_attention(**good, key_mask=torch.arange(8 * size)[None] != 3 + odd)
    mask = torch.ones(1, 8, dtype=torch.bool)
    packed = Sharding.contiguous([8] * size, [0, 8 * size])
    for changes, message in [
        ({"key_mask": mask}, rf"key_mask must have shape \[1, {8 * size}\]"),
        ({"key_mask": mask, "sharding": packed}, "does not apply to packed"),
        ({"sharding": None, "check": False}, "needs a sharding"),
        ({"group": "world"}, "group must be a process group"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            context_parallel_attention(**good | changes)
    verify(small_call(8 * size), sharding)  # The group is still in step.


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_fault_on_one_rank_is_an_error_on_all(size):
    ranks.run(size, disagreements)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_attention(*small_call(8).inputs)


def test_every_backend_gives_the_gradients_of_a_part_of_the_keys(backend, device, half):
    """What a full layer relies on: the backward op, given the `out` and `lse` of all the keys."""
    call = random_call(device, half, (1, 70), (1, 150)).replace(dlse=None)
    out, lse = attention(*call.inputs, return_lse=True, backend="eager")

    def part(keys, sinks, right):
        inputs = call.q, call.k[:, keys], call.v[:, keys], sinks
        return ops.attention_backward(out, lse, call.dout, None, *inputs, *[None] * 7, right, None, 0.0, None, backend)

    earlier, own = part(slice(80), None, None), part(slice(80, None), call.sinks, 0)
    dk, dv = (torch.cat([earlier[index], own[index]], 1) for index in (1, 2))
    call.check({"dq": earlier[0] + own[0], "dk": dk, "dv": dv, "dsinks": own[3]})
