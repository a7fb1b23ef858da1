"""`attention_with_kvcache` among torch's features, and on bad input."""

import contextlib
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from granite_swa_kernels import attention_with_kvcache
from tests.caches import FP8, bits, cache_call


def small(**options):
    return cache_call("cpu", torch.float32, [3, 40], **{"dim": 16} | options)


@pytest.mark.parametrize("lengths", ["tensor", "int"])
def test_opcheck(lengths):
    call = small(page_size=16)
    caches, given = (
        (x.nan_to_num() for x in call.inputs[1:3]),
        (call.lengths, None) if lengths == "tensor" else (None, 3),
    )
    tensors = call.sinks, *(call.options[name] for name in ("k", "v", "block_table")), None, None, None
    arguments = call.q, *caches, given[0], *tensors, given[1], False, 7, 0, None, None, None, "auto"
    torch.library.opcheck(torch.ops.granite_swa.attention_with_kvcache, arguments)


@pytest.mark.parametrize("options", [{"ring": True, "window": 8, "slots": 8, "queries": 3}, {"fp8": True}])
def test_compiled(options):
    call = small(**options)
    call.verify("auto", function=torch.compile(attention_with_kvcache, fullgraph=True))


@pytest.mark.parametrize("autocast", [False, True])
def test_an_exported_call_refuses_only_the_backward_pass(autocast):
    class Step(torch.nn.Module):
        def forward(self, q, cache):
            return attention_with_kvcache(q, cache, cache, 4)

    q, cache = torch.randn(1, 1, 2, 16), torch.randn(1, 8, 2, 16)
    program, expected = torch.export.export(Step(), (q, cache)).module(), Step()(q, cache)
    with torch.autocast("cpu", enabled=autocast):
        out = program(q.requires_grad_(), cache)
        with pytest.raises(NotImplementedError, match="no gradient"):
            Step()(q, cache)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="no gradient"):
        out.sum().backward()


def test_one_graph_serves_every_length_without_copying_the_cache():
    torch.compiler.reset()
    call, counter = small(slots=4096), CompileCounterWithBackend("inductor")
    k, v = (x.nan_to_num() for x in call.inputs[1:3])

    @torch.compile(fullgraph=True, backend=counter)
    def step(lengths):
        return attention_with_kvcache(call.q, k, v, lengths, call.sinks, **call.options)

    _, (code,) = torch._inductor.utils.run_and_get_code(step, call.lengths)
    for done in range(1, 6):
        step(call.lengths + done)
    assert counter.frame_count == 1
    assert torch.equal(k[:, 40:46][1], call.options["k"][1].expand(6, -1, -1))
    assert "empty_strided_cpu((2, 4096" not in code


def test_autocast_casts_to_the_dtype_of_the_cache():
    call = cache_call("cpu", torch.bfloat16, [3, 40], dim=16)
    wide = {"k": call.options["k"].float()}
    with torch.autocast("cpu", torch.float16):
        results = attention_with_kvcache(call.q.float(), *call.inputs[1:], return_lse=True, **call.options | wide)
    assert results[0].dtype == torch.bfloat16
    call.check(*results)


@pytest.mark.parametrize("gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("watcher", [contextlib.nullcontext, lambda: torch.device("cpu"), torch.profiler.profile])
@pytest.mark.parametrize("wrap", [torch.clone, lambda x: TwoTensor(x.clone(), x.clone())], ids=["plain", "subclass"])
def test_autograd_notices_a_write_to_what_it_saved(wrap, watcher, gradients):
    call = small()
    written = k_cache, v_cache, out = [wrap(x) for x in (call.k_cache, call.v_cache, call.q)]
    losses = [(torch.ones((), requires_grad=True) * x).sum() for x in written]
    with gradients(), watcher():
        attention_with_kvcache(call.q, k_cache, v_cache, call.lengths, out=out, **call.options)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("negated", [("out",), ("k_cache",), ("q", "k_cache", "v_cache", "out")], ids="+".join)
def test_lazily_negated_tensors_are_written(negated):
    call = small()
    plain = {"q": call.q, "k_cache": call.k_cache, "v_cache": call.v_cache, "out": torch.zeros_like(call.q)}
    given = {name: torch._neg_view(-x) if name in negated else x.clone() for name, x in plain.items()}
    for tensors in (plain, given):
        assert attention_with_kvcache(**tensors, cache_seqlens=call.lengths, **call.options) is tensors["out"]
    torch.testing.assert_close(given, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trainable_sinks_need_gradients_off(mode):
    with mode():
        call = small()
        call.sinks = torch.nn.Parameter(call.sinks)
        results = call.run("auto")
        call.sinks = call.sinks.detach()
        call.check(*results)


def test_flops_count_the_visible_tokens():
    with FlopCounterMode(display=False) as counter:
        small(queries=2, window=8).run("auto")
    assert counter.get_total_flops() == (4 + 5 + 8 + 8) * 10 * 4 * 16


def test_every_form_of_a_scale_agrees():
    call = small(fp8=True, new=0)
    forms = 0.5, torch.tensor(0.5), torch.tensor([0.5]), torch.full((2,), 0.5), torch.full((2, 2), 0.5)
    first, *others = (call.run("auto", k_scale=x, v_scale=x)[0] for x in forms)
    assert all(torch.equal(first, other) for other in others)


CACHE, TABLE = torch.zeros(2, 44, 2, 16), torch.zeros(2, 1, dtype=torch.int32)
FP8_CACHES = {"k_cache": CACHE.to(FP8), "v_cache": CACHE.to(FP8)}
ROWS = {"q": torch.ones(2, 10, 16), "k": CACHE[0, :2], "v": CACHE[0, :2], "cu_seqlens_q": torch.arange(3)}
BAD = [
    ({"k_cache": None}, TypeError, "k_cache must be a tensor, got NoneType"),
    ({"k_cache": CACHE.half()}, TypeError, "k_cache must have dtype torch.float32 or .*e4m3fn, got torch.float16"),
    ({"v_cache": CACHE.to(FP8)}, TypeError, "v_cache must have dtype torch.float32"),
    ({"v_cache": CACHE[:, :9]}, ValueError, "k_cache and v_cache may differ only in head dim"),
    ({"k_cache": CACHE[:1], "v_cache": CACHE[:1]}, ValueError, "q's batch size 2, got 1"),
    ({"k_cache": CACHE[:, :0], "v_cache": CACHE[:, :0]}, ValueError, "from 1 to 268435456 slots .* got 0"),
    ({"v_cache": CACHE[:1].expand(2, -1, -1, -1)}, ValueError, "v_cache is an expanded view"),
    ({"cache_seqlens": [3, 40]}, TypeError, r"cache_seqlens must be an integer, got \[3, 40\]"),
    ({"cache_seqlens": None}, TypeError, "cache_seqlens must be an integer, got None"),
    ({"cache_seqlens": 44}, ValueError, "cache_seqlens must be from 0 to 44, less the 1 new tokens, got 44"),
    ({"cache_seqlens": -1}, ValueError, "cache_seqlens .* got -1"),
    ({"cache_seqlens": torch.zeros(2)}, TypeError, "cache_seqlens must have dtype .* got torch.float32"),
    ({"cache_seqlens": TABLE}, ValueError, r"cache_seqlens must have shape \[\] or \[2\], got \[2, 1\]"),
    ({"cache_seqlens": TABLE[:, 0].to("meta")}, ValueError, "cache_seqlens is on meta"),
    ({"v": None}, ValueError, "k and v must be given together"),
    ({"v": CACHE[:, :2]}, ValueError, r"v must have shape \[2, 1, 2, 16\], got \[2, 2, 2, 16\]"),
    ({"v": CACHE[:, :1].half()}, TypeError, "v must have dtype torch.float32"),
    ({"sinks": torch.zeros(20)}, ValueError, r"sinks must have shape \[10\]"),
    ({"sinks": torch.zeros(10, requires_grad=True)}, NotImplementedError, r"no gradient.*torch.no_grad\(\)"),
    ({"block_table": TABLE[:1]}, ValueError, r"block_table must have shape \[2, max_pages\], got \[1, 1\]"),
    ({"block_table": TABLE.float()}, TypeError, "block_table must have dtype"),
    ({"block_table": TABLE, "k_cache": CACHE[:0], "v_cache": CACHE[:0]}, ValueError, "at least one page"),
    ({"key_mask": TABLE}, TypeError, "key_mask must have dtype torch.bool"),
    ({"key_mask": TABLE[0].bool()}, ValueError, r"key_mask must have shape \[2, tokens\], got \[1\]"),
    ({"ring": 1}, TypeError, "ring must be True or False, got 1"),
    ({"ring": True}, ValueError, "ring=True needs a window"),
    ({"ring": True, "window": 46}, ValueError, "a ring needs 45 slots, and this one has 44"),
    ({"k_scale": 2.0}, ValueError, "k_scale applies only to a torch.float8_e4m3fn cache"),
    ({"v_scale": 0, **FP8_CACHES}, ValueError, "v_scale must be positive and finite, got 0"),
    ({"v_scale": torch.ones(10), **FP8_CACHES}, ValueError, r"v_scale must have shape .* got \[10\]"),
    ({"scale": math.inf}, ValueError, "scale must be finite"),
    ({"num_splits": 0}, ValueError, "num_splits must be from 1 to 256, or None, got 0"),
    ({"out": torch.zeros(2, 1, 10, 8)}, ValueError, r"out must have shape \[2, 1, 10, 16\]"),
    ({"out": torch.zeros(2, 1, 10, 16).half()}, TypeError, "out must have dtype torch.float32"),
    ({"out": torch.zeros(16).expand(2, 1, 10, 16)}, ValueError, "out is an expanded view"),
    ({"out": []}, TypeError, "out must be a tensor"),
    ({"cu_seqlens_q": torch.arange(3)}, ValueError, r"q must be \[tokens, heads, head dim\]"),
    ({**ROWS, "cu_seqlens_q": torch.arange(3.0)}, TypeError, "cu_seqlens_q must have dtype"),
    ({**ROWS, "cu_seqlens_q": torch.arange(2)}, ValueError, "q's batch size 1, got 2"),
    ({**ROWS, "k": CACHE[0, :3]}, ValueError, r"k must have shape \[2, 2, 16\]"),
    ({**ROWS, "cu_seqlens_q": torch.tensor([0, 2, 1])}, ValueError, "cu_seqlens_q must rise .* entry 2 is 1"),
    ({**ROWS, "cu_seqlens_q": torch.tensor([0, 1, 3])}, ValueError, "at most 2, q's rows, and entry 2 is 3"),
    ({**ROWS, "cache_seqlens": torch.tensor([3, 44])}, ValueError, "less the 1 new tokens, got 44"),
    ({"backend": "torch"}, ValueError, "one of 'auto', 'eager', 'triton', 'hopper', 'cuda', got 'torch'"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input_is_named_and_writes_nothing(changes, error, message):
    call = small()
    arguments = dict(zip(("q", "k_cache", "v_cache", "cache_seqlens", "sinks"), call.inputs, strict=True))
    arguments |= call.options | changes
    caches = [x for name, x in arguments.items() if name.endswith("_cache") and x is not None]
    before = [bits(x).clone() for x in caches]
    with pytest.raises(error, match=message):
        attention_with_kvcache(**arguments)
    assert all(map(torch.equal, map(bits, caches), before))


PACKED = {
    "append": {"page_size": 16, "padding": (1, 2)},
    "read": {"new": 0, "window": 8, "fp8": True},
    "ring": {"ring": True, "window": 8, "slots": 8},
}


def packed(case):
    return cache_call("cpu", torch.float32, [3, 9, 40], [12, 0, 1], dim=16, **PACKED[case])


class Step(torch.nn.Module):
    def forward(self, *arguments, **options):
        return attention_with_kvcache(*arguments, **options)


def exported(*arguments, **options):
    return torch.export.export(Step(), arguments, options).run_decompositions({}).module()(*arguments, **options)


@pytest.mark.parametrize("case", PACKED)
@pytest.mark.parametrize("how", ["plain", "compiled", "exported"])
def test_out_is_written_and_returned(case, how):
    call = packed(case)
    larger = torch.zeros(len(call.q), 12, 32)
    out = larger[:, 1:-1, ::2]
    function = {"plain": Step(), "compiled": torch.compile(Step(), fullgraph=True), "exported": exported}[how]
    result, lse = call.verify("auto", function=function, out=out)
    call.check(out, lse)
    assert result is out or how == "exported"
    assert larger.count_nonzero() == out.count_nonzero()


@pytest.mark.parametrize("op", ["_attention_with_kvcache_out", "_read_kvcache_out"])
def test_opcheck_with_out(op):
    call = packed("append")
    new = [None if "read" in op else call.options[name].nan_to_num() for name in "kv"]
    tensors = call.q, *(x.nan_to_num() for x in call.inputs[1:]), *new, call.options["block_table"], None, None, None
    options = None, False, 7, 0, None, None, None, "auto", call.options["cu_seqlens_q"]
    torch.library.opcheck(getattr(torch.ops.granite_swa, op), (torch.zeros_like(call.q), *tensors, *options))


def test_autograd_notices_a_write_to_a_saved_out():
    call = small()
    out = torch.zeros_like(call.q)
    loss = (torch.ones((), requires_grad=True) * out).sum()
    call.verify("auto", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_flops_of_packed_queries():
    with FlopCounterMode(display=False) as counter:
        packed("append").run("auto")
    assert counter.get_total_flops() == (sum(range(4, 16)) + 41) * 10 * 4 * 16
