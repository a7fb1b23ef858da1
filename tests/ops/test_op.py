"""A call skips the dispatcher only when nothing could tell."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from granite_swa_kernels import apply_rope, attention, attention_with_kvcache
from granite_swa_kernels.ops import attention as ops
from granite_swa_kernels.ops.arguments import Attention
from tests.support import random_call

TABLE = torch.rand(1, 6, 4)
CALLS = {
    "attention": lambda q, k, v: attention(q, k, v),
    "_read_kvcache": lambda q, k, v: attention_with_kvcache(q, k, v, 6),
    "attention_with_kvcache": lambda q, k, v: attention_with_kvcache(q, k, v, 0, k=k.clone(), v=v.clone()),
    "rope": lambda q, k, v: apply_rope(q, k, TABLE, TABLE)[0],
}


@pytest.fixture(params=CALLS)
def planned(request):
    """An op's name, a call of it that already has a plan, the call's tensors and its result."""
    call, inputs = CALLS[request.param], random_call("cpu", torch.float32, (2, 6), dim=8).inputs[:3]
    return request.param, call, inputs, call(*inputs)


def test_the_schemas_have_only_gained_arguments_with_defaults():
    for line in Path(__file__).with_name("released_schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.granite_swa, old.name.partition("::")[2]).default._schema
        assert str(new).startswith(line.partition(") -> ")[0])
        assert all(x.has_default_value() for x in new.arguments[len(old.arguments) :])
        assert len(new.returns) == len(old.returns)


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [Dispatches, Functions])
def test_modes_see_the_op(planned, mode):
    name, call, inputs, expected = planned
    mode = mode()
    mode.seen = []
    with mode:
        assert torch.equal(call(*inputs), expected)
    assert mode.seen.count(f"granite_swa.{name}.default") == 1


def test_the_profiler_sees_the_op(planned):
    name, call, inputs, _ = planned
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*inputs)
    assert f"granite_swa::{name}" in {event.name for event in profile.events()}


def test_a_mode_sees_the_backward_of_a_call_that_it_did_not_see():
    q, k, v, _ = random_call("cpu", torch.float32, (2, 6), dim=8).inputs
    loss, mode = attention(q.requires_grad_(), k, v).sum(), Dispatches()
    mode.seen = []
    with mode:
        loss.backward()
    assert "granite_swa.attention_backward.default" in mode.seen


@pytest.mark.parametrize("planned", ["attention", "_read_kvcache", "rope"], indirect=True)
def test_subclasses_vmap_and_lazy_tensors(planned):
    _, call, (q, k, v), expected = planned
    assert torch.equal(call(TwoTensor(q, 2 * q), k, v).a, expected)
    assert torch.equal(torch.vmap(call, (0, None, None))(torch.stack([q, 2 * q]), k, v)[0], expected)
    assert torch.equal(call(torch._neg_view(-q), k, v), expected)
    torch.testing.assert_close(call(torch._efficientzerotensor(q.shape), k, v), call(0 * q, k, v))
    with pytest.raises(TypeError, match="q must be a dense tensor"):
        call(q.to_sparse(), k, v)


def test_inference_mode_outranks_enable_grad(planned):
    _, call, (q, k, v), expected = planned
    with torch.inference_mode(), torch.enable_grad():
        out = call(q.requires_grad_(), k.clone(), v)
    assert torch.equal(out, expected)
    assert not out.requires_grad


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_skips_the_dispatcher_and_casts_only_on_its_own_device(device):
    x = torch.ones(1, 6, 2, 8)
    torch.set_autocast_enabled(device, True)
    try:
        results = ops.FORWARD.directly(Attention(x, x, x, *[None] * 10, 0.0, None, "auto"))
    finally:
        torch.set_autocast_enabled(device, False)
    assert results[0].dtype == (torch.bfloat16 if device == "cpu" else torch.float32)


def test_training_under_autocast_does_not_import_dynamo():
    script = """if True:
        import sys, torch, granite_swa_kernels as swa
        x = torch.ones(1, 6, 2, 8, requires_grad=True)
        with torch.autocast("cpu"):
            swa.attention(x, x, x, scale=1, dropout_p=0.1).sum().backward()
            swa.attention_with_kvcache(*[x.detach()] * 3, 6)
        assert "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_forward_mode_is_refused(planned):
    _, call, (q, k, v), _ = planned
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lambda q: call(q, k, v), (q,), (q,))
    with forward_ad.dual_level():
        call(q, k, v)
        with pytest.raises(NotImplementedError, match="forward mode"):
            call(q, forward_ad.make_dual(k, k), v)


def test_forward_mode_over_the_backward_pass_is_refused():
    q, k, v, _ = random_call("cpu", torch.float32, (2, 6), dim=8).inputs
    out = attention(q.requires_grad_(), k, v)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        torch.autograd.grad(out, q, forward_ad.make_dual(out.detach(), out.detach()))


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_autocast_on_other_devices(device, monkeypatch):
    """Their tensors can only be pretended here, so this stops where the fallback would start."""
    seen = []
    torch.set_autocast_enabled(device, True)
    try:
        with FakeTensorMode():
            q, v = (torch.empty(1, 6, 2, 8, dtype=x, device=device) for x in (torch.float32, torch.float16))
            key = getattr(torch._C.DispatchKey, f"Autocast{device.upper()}")
            arguments = Attention(q, q, v, *[None] * 10, 0.0, None, "auto")
            op = ops.FORWARD.overload
            monkeypatch.setattr(
                ops.FORWARD, "overload", lambda *a: seen.append((a, torch.is_autocast_enabled(device))) or (q, q)
            )
            op.redispatch(torch._C.DispatchKeySet(key), *arguments)
    finally:
        torch.set_autocast_enabled(device, False)
    ((arguments, enabled),) = seen
    assert ({x.dtype for x in arguments[:3]}, enabled) == ({torch.get_autocast_dtype(device)}, False)
