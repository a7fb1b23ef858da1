"""A plan serves the calls that it is right for, and no other."""

import contextlib
import gc
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from granite_swa_kernels import apply_rope, attention, attention_varlen, attention_with_kvcache, oracle
from granite_swa_kernels.backends import plans, recording
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_with_kvcache
from granite_swa_kernels.ops import kvcache
from granite_swa_kernels.ops.arguments import KVCache
from tests import simulated_extension
from tests.caches import cache_call
from tests.support import LAYOUTS, attend, packed_call, random_call


@contextlib.contextmanager
def python_calls():
    """The functions of the package and of Triton that start inside the block, generated ones included."""
    calls = []

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(("granite_swa_kernels", "triton", "namedtuple_")):
            calls.append(frame.f_code.co_name)

    with mock.patch.object(recording, "record", side_effect=AssertionError("planned again")):
        sys.setprofile(note)
        try:
            yield calls
        finally:
            sys.setprofile(None)


@pytest.fixture
def compiled(runner):
    if runner == "interpreter":
        pytest.skip("the interpreter is Python")


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("window", [128, None])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_new_length_takes_few_python_calls(packed, window, kernel_backend, device, half):
    def call_of(tokens):
        if packed:
            return packed_call(device, half, [tokens - 9, *[3] * (tokens % 4)], window=window)
        return random_call(device, half, (2, tokens), window=window)

    call_of(151).run(kernel_backend)
    call = call_of(170)
    with python_calls() as forward:
        attend(*call.inputs, backend=kernel_backend, **call.options)
    with torch.autograd.set_multithreading_enabled(False), python_calls() as both:
        results = call.run(kernel_backend)
    assert len(forward) <= 40
    assert len(forward) < len(both) <= 90
    call.check(results)


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("options", [{"ring": True, "window": 128, "slots": 128}, {"page_size": 16}], ids=str)
def test_a_decode_step_takes_few_python_calls(options, cache_backend, device, half):
    if cache_backend == "eager":
        pytest.skip("applies to kernels only")
    first, call = (
        cache_call(device, half, [n, n], num_splits=None if "ring" in options else 2, **options) for n in (200, 333)
    )
    attention_with_kvcache(*first.inputs[:3], 200, first.sinks, backend=cache_backend, **first.options)
    with python_calls() as calls:
        results = attention_with_kvcache(
            *call.inputs[:3], 333, call.sinks, backend=cache_backend, return_lse=True, **call.options
        )
    assert len(calls) <= 40
    call.check(*results)


@pytest.mark.usefixtures("compiled")
def test_a_new_mix_takes_few_python_calls(cache_backend, device, half):
    if cache_backend == "eager":
        pytest.skip("applies to kernels only")
    first, call = (cache_call(device, half, [600, 9, 30][:n], [2, 80, 1][:n], page_size=16) for n in (2, 3))
    first.run(cache_backend, out=first.q.clone())
    options = call.options | {"out": call.q.clone(), "backend": cache_backend, "return_lse": True}
    with python_calls() as calls:
        results = attention_with_kvcache(*call.inputs, **options)
    assert len(calls) <= 40
    call.check(*results)


def test_the_other_interfaces_take_few_python_calls(auto_as_on_a_gpu, runner, device, half):
    if runner == "ptxsim":
        simulated_extension.install()
    q, k, v, sinks = random_call(device, half, (2, 150)).inputs
    table = torch.ones(1, 150, 64, dtype=half, device=device)
    for call in (
        lambda: flash_attn_func(q, k, v, causal=True, window_size=(127, 0), learnable_sink=sinks),
        lambda: flash_attn_with_kvcache(q[:, :1], k, v, k[:, :1], v[:, :1], cache_seqlens=9, learnable_sink=sinks),
        lambda: apply_rope(q, k, table, table),
    ):
        call()
        with python_calls() as calls:
            call()
        assert len(calls) <= 40


def odd_strides(x):
    """Multiples of 8 but not of 16, on which Triton specialises."""
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 8)[..., :-8].copy_(x)


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_change_of_strides_or_alignment_is_noticed(name, backend, device, half):
    call = random_call(device, half, (2, 21), window=128)
    call.verify(backend)
    for layout in [*LAYOUTS.values(), *[odd_strides] * (name == "k")]:
        changed = call.replace(**{name: layout(getattr(call, name))})
        changed.check(changed.run(backend))


def test_a_change_of_any_option_or_small_tensor_is_noticed(backend, device, half):
    call = random_call(device, half, (2, 40), window=128, scale=0.1, q_offset=3)
    call.verify(backend)
    misaligned, strided = torch.randn(11, device=device)[1:], torch.randn(10, 2, device=device)[:, 1]
    for changed in (
        *(call.replace(sinks=sinks) for sinks in (misaligned, strided, call.sinks.half())),
        *(call.replace(options=call.options | x) for x in ({"scale": 0.2}, {"q_offset": 9}, {"causal": False})),
        *(call.replace(options=call.options | {"window": window}) for window in (1, 5, 129)),
        call.replace(dlse=call.dlse.mT.contiguous().mT),
    ):
        changed.check(changed.run(backend))


def test_a_change_of_dtype_or_heads_is_noticed():
    for dtype, heads, dim in [(torch.float32, (4, 2), 8), (torch.float64, (4, 2), 8), (torch.float64, (6, 2), 16)] * 2:
        random_call("cpu", dtype, (2, 9), heads=heads, dim=dim).verify("auto")


def test_a_change_of_a_caches_layout_is_noticed(cache_backend, device, half):
    for layout in ("tokens-first", "heads-first", "misaligned", "slice"):
        call = cache_call(device, half, [9, 30])
        call.v_cache = LAYOUTS[layout](call.v_cache)
        call.verify(cache_backend)


X, CU = torch.ones(2, 5, 2, 8), torch.tensor([0, 5])
GOOD = {
    attention: {
        "q": X,
        "k": X,
        "v": X,
        "sinks": X[0, 0, :, 0],
        "scale": 0.5,
        "q_offset": 1,
        "key_mask": X[..., 0, 0] > 0,
    },
    attention_varlen: {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": CU, "cu_seqlens_k": CU, "softcap": 1.0},
    attention_with_kvcache: {"q": X, "k_cache": X, "v_cache": X, "cache_seqlens": 0, "k": X, "v": X, "num_splits": 1},
    apply_rope: {"q": X, "k": X, "cos": X[:, :, 0, :4], "sin": X[:, :, 0, :4]},
}


def faults(x):
    if not torch.is_tensor(x):
        return [-(2**30), 2**30] if isinstance(x, int) else [math.nan, math.inf, 1e39]
    return [x.to(torch.int8), x.to("meta"), x[None], *(torch.cat([x] * 3, axis) for axis in range(x.ndim))]


@pytest.mark.parametrize("function", GOOD, ids=lambda function: function.__name__)
def test_a_bad_input_gets_the_same_error_after_good_ones(function):
    def outcome(arguments):
        try:
            return repr(function(**arguments))
        except (TypeError, ValueError) as error:
            return repr(error)

    good = GOOD[function]
    for name, value in good.items():
        for fault in faults(value):
            plans.clear()
            first = outcome(good | {name: fault})
            function(**good)
            assert outcome(good | {name: fault}) == first


def test_the_store_is_bounded_and_keeps_no_tensor():
    for heads in range(1, plans.MOST_PLANS + 5):
        x = torch.randn(1, 2, heads, 8)
        oracle.check({"out": attention(x, x, x)}, x, x, x)
        with python_calls() if heads > 1 else contextlib.nullcontext():  # a plan in use stays
            attention(*torch.ones(3, 1, 2, 1, 8))
    assert max(len(store.plans) for store in plans._stores) == plans.MOST_PLANS
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


class OnCuda(torch.Tensor):
    """Recording runs no step, so it can be shown tensors that only say that they are on a GPU."""

    device, is_cuda = torch.device("cuda", 1), True


def test_a_plan_holds_only_on_its_device(cache_backend, runner, monkeypatch):
    if runner == "gpu":
        pytest.skip("test_gpu.py has the real case")
    current = [1]
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[0], raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr("granite_swa_kernels.backends.device.Device.refusal", lambda *_: None)
    for module in ("common.launching.step", "cuda.launch.step", "eager.launch.kvcache"):
        monkeypatch.setattr(f"granite_swa_kernels.backends.{module}", lambda *_: None)
    call = cache_call("cpu", torch.float16, [9, 30], new=0)
    q, k, v = (x.as_subclass(OnCuda) for x in call.inputs[:3])
    a = KVCache(q, k, v, *[None] * 8, 9, False, None, 0, None, None, None, cache_backend)
    plan = recording.record(plans.Plans(kvcache._attend)._on_device, a)
    current[0] = 0
    assert plan(a) is None
    current[0] = 1
    assert plan(a._replace(q=call.q)) is None
    assert plan(a)[0].shape == q.shape


def test_tritons_own_launcher_gets_from_a_plan_what_it_gets_from_triton(runner):
    if runner != "ptxsim":
        pytest.skip("on a GPU every test shows this")
    script, root = Path(__file__).with_name("stub_libcuda.py"), Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "same", done.stderr[-3000:]
