"""A plan serves the calls that it is right for, and no other."""

import contextlib
import dataclasses
import gc
import math
import sys
import weakref
from unittest import mock

import pytest
import torch

from granite_swa_kernels import apply_rope, attention, attention_varlen, attention_with_kvcache, oracle
from granite_swa_kernels.backends import plans, recording, registry
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_with_kvcache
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

    first = call_of(151)
    attend(*first.inputs, backend=kernel_backend, **first.options)  # Inference has a plan of its own.
    first.run(kernel_backend)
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


@pytest.mark.gpu
def test_the_other_interfaces_take_few_python_calls(device, half):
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


@pytest.mark.gpu
@pytest.mark.core
def test_autocast_adds_few_python_calls(device, half):
    call, counts = random_call(device, half, (2, 40), window=128), []
    call.run("auto")
    for enabled in (False, True):
        with torch.autocast("cuda", half, enabled), torch.autograd.set_multithreading_enabled(False):
            with python_calls() as calls:
                call.run("auto")
            counts.append(len(calls))
    assert counts[1] == counts[0] + 2  # each pass's cast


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


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_plan_holds_only_on_its_device(cache_backend):
    for inputs, current in ((1, 1), (1, 0), (0, 0), (0, 1)):
        call = cache_call(f"cuda:{inputs}", torch.bfloat16, [9, 30])
        with torch.cuda.device(current):
            call.verify(cache_backend)


def test_a_setting_that_changes_while_a_call_is_planned_costs_only_another_plan(monkeypatch):
    """As if another thread had changed it."""
    flag, seen = [0], []

    def refusal(problem, which):
        first = recording.setting(read)
        flag[0] = 1
        seen.append((first, recording.setting(read)))

    def read():
        return flag[0]

    monkeypatch.setitem(registry.DECLARED, "eager", dataclasses.replace(registry.DECLARED["eager"], refusal=refusal))
    assert torch.equal(attention(X, X, X), X)
    assert seen == [(0, 0), (1, 1)]


def test_a_launcher_may_not_make_a_real_tensor(monkeypatch):
    def forward(problem, out, lse):
        recording.step(print, torch.zeros(1).data_ptr())

    monkeypatch.setattr(registry.DECLARED["eager"].launchers(), "forward", forward)
    with pytest.raises(TypeError, match="a launcher called zeros, whose tensor all later calls would share"):
        attention(X, X, X)


def kinds_of_call(tokens):
    """Functions that give tensors, by the kernels that they launch."""
    torch.manual_seed(0)
    dense, packed = random_call("cuda", torch.bfloat16, (2, tokens)), packed_call("cuda", torch.bfloat16, [7, tokens])
    window = dense.replace(options={"window": 128})
    mix = cache_call("cuda", torch.bfloat16, [9, 30], [1, tokens], page_size=16, slots=256)
    table = torch.rand(1, tokens, 64, dtype=torch.bfloat16, device="cuda")
    return {
        "hopper": lambda: [*window.run("hopper").values(), *(x for n, x in dense.run("hopper").items() if n != "dq")],
        "triton": lambda: [*window.run("triton").values(), *apply_rope(dense.q, dense.k, table, table)],
        "packed": lambda: attend(*packed.inputs, **packed.options),
        "cache": lambda: attention_with_kvcache(*mix.inputs, return_lse=True, **mix.options),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [pytest.param("triton", marks=pytest.mark.core), "hopper", "packed", "cache"])
def test_a_plan_launches_what_triton_itself_would(kind, recorded, monkeypatch):
    """The plan is from another length. Triton's own way shows by its hook."""
    hooked, launches = [], [] if recorded is None else recorded.launches
    if kind == "hopper" and (reason := registry.unavailable(kind)):
        pytest.skip(reason)

    def outcome(call):
        launches.clear()
        results = [x.cpu() for x in call()]
        return results, [(x.ptx, x.grid, x.block, x.shared_bytes, x.dependent, x.written_bytes) for x in launches]

    monkeypatch.setattr("triton.knobs.runtime.launch_enter_hook", hooked.append)
    monkeypatch.setattr("granite_swa_kernels.backends.common.launching.NEWEST_TESTED", (99, 0))
    kinds_of_call(150)[kind]()
    with python_calls():  # which allows no new plan
        results, direct = outcome(kinds_of_call(171)[kind])
    assert not hooked
    plans.clear()
    if kind == "triton":
        monkeypatch.setattr("granite_swa_kernels.backends.common.launching.NEWEST_TESTED", (3, 5))
    else:
        monkeypatch.setenv("GRANITE_SWA_DISABLE", "direct_launch")
    expected, own = outcome(kinds_of_call(171)[kind])
    assert hooked
    assert direct == own
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
