"""`torch.func`'s transforms, against a loop and plain autograd."""

from unittest import mock

import pytest
import torch
from torch.func import grad, hessian, jacrev, vmap

from granite_swa_kernels import apply_rope, attention, merge_attention
from granite_swa_kernels.backends import plans
from granite_swa_kernels.backends.eager import passes
from tests.support import attend, packed_call, random_call

SAMPLES = 3


def sample(packed):
    sizes = {"heads": (4, 2), "dim": 8}
    if packed:
        call = packed_call("cpu", torch.float64, [int(split := torch.randint(6, ())), int(6 - split)], **sizes)
    else:
        options = {"key_mask": torch.rand(2, 6) < 0.8, "q_offset": torch.randint(3, ())}
        call = random_call("cpu", torch.float64, (2, 5), (2, 6), **sizes, **options)
    return dict(zip(("q", "k", "v", "sinks"), call.inputs, strict=True)) | call.options


def loss(leaves, options):
    out, lse = attend(**leaves, **options, window=4)
    return out.square().sum() + lse.sin().sum()


@pytest.mark.parametrize(
    ("packed", "mapped", "calls"),
    [
        (False, "q k v", (1, 1)),
        (False, "sinks", (1, 1)),
        (False, "k key_mask q_offset", (1, SAMPLES)),
        (False, "sinks key_mask", (SAMPLES, SAMPLES)),
        (True, "q sinks", (1, 1)),
        (True, "v cu_seqlens_q", (SAMPLES, SAMPLES)),
    ],
)
def test_gradients_of_each_sample(packed, mapped, calls, monkeypatch):
    shared, samples = sample(packed), [sample(packed) for _ in range(SAMPLES)]
    samples = [{name: x[name] for name in mapped.split()} for x in samples]

    def split(own):
        given = shared | own
        return {name: given.pop(name) for name in ("q", "k", "v", "sinks")}, given

    def by_autograd(own):
        leaves, options = split(own)
        value = loss(leaves := {name: x.clone().requires_grad_() for name, x in leaves.items()}, options)
        return *torch.autograd.grad(value, list(leaves.values())), value

    expected = list(map(torch.stack, zip(*map(by_autograd, samples), strict=True)))
    for name in ("forward", "backward"):
        monkeypatch.setattr(passes, name, mock.Mock(wraps=getattr(passes, name)))
    plans.clear()
    stacked = {name: torch.stack([x[name] for x in samples], -1) for name in mapped.split()}
    gradients, value = vmap(lambda own: torch.func.grad_and_value(loss)(*split(own)), -1)(stacked)
    torch.testing.assert_close([*gradients.values(), value], expected)
    assert (passes.forward.call_count, passes.backward.call_count) == calls


def test_autograd_outside_vmap_and_a_jacobian():
    q, k, v = torch.randn(3, SAMPLES, 1, 3, 1, 8, dtype=torch.float64)
    assert torch.autograd.gradcheck(vmap(attention), (q.requires_grad_(), k, v), fast_mode=True)
    of_k = lambda k: attention(q[0].detach(), k, v[0])  # noqa: E731
    torch.testing.assert_close(jacrev(of_k)(k[0]), torch.autograd.functional.jacobian(of_k, k[0]))


def test_dropout_under_vmap_follows_its_randomness():
    x = torch.randn(1, 6, 2, 8).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        first, second = vmap(grad(lambda x: attention(x, x, x, dropout_p=0.5).sum()), randomness=randomness)(x)
        assert torch.equal(first, second) == (randomness == "same")


def test_autocast_under_vmap_takes_mixed_dtypes():
    q, v = torch.randn(SAMPLES, 1, 6, 2, 8), torch.randn(SAMPLES, 1, 6, 2, 8).bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(vmap(attention)(q, q, v), torch.stack(list(map(attention, q, q, v))))


def test_merging_under_vmap():
    def merged(outs, lses):
        return merge_attention(outs.unbind(), lses.unbind(), torch.ones(2))[0]

    outs, lses = torch.randn(SAMPLES, 2, 5, 2, 8), torch.randn(SAMPLES, 2, 2, 5)
    torch.testing.assert_close(vmap(merged)(outs, lses), torch.stack(list(map(merged, outs, lses))))


def test_rope_under_vmap_and_to_any_order():
    q, k = torch.randn(2, SAMPLES, 2, 3, 1, 4, dtype=torch.float64)
    cos, sin = torch.randn(2, SAMPLES, 3, 2, dtype=torch.float64)
    each = [apply_rope(q[i], k[0], cos[i], sin[0]) for i in range(SAMPLES)]
    found = vmap(apply_rope, (0, None, 0, None))(q, k[0], cos, sin[0])
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))
    cubed = lambda q: apply_rope(q, k[0], cos[0], sin[0])[0].pow(3).sum()  # noqa: E731
    torch.testing.assert_close(jacrev(grad(cubed))(q[0]), torch.autograd.functional.hessian(cubed, q[0]))


@pytest.mark.parametrize(("outer", "message"), [(lambda f: jacrev(grad(f)), "second"), (hessian, "forward mode")])
def test_a_second_derivative_is_refused(outer, message):
    with pytest.raises(NotImplementedError, match=message):
        outer(lambda x: attention(x, x, x).sum())(torch.randn(1, 2, 1, 8))
