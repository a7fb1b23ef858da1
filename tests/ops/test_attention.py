"""The ops inside PyTorch: opcheck, compile, export, autocast, checkpointing and FLOP counts."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from granite_swa_kernels import attention, oracle
from tests.support import assert_identical, attend, packed_call, padding_mask, random_call, skip_if_refused

OPS = torch.ops.granite_swa


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def call_of(layout, device, dtype, batch=2, tokens=37):
    if layout == "packed":
        return packed_call(device, dtype, [tokens - 9] + [9] * batch, window=128)
    if layout == "dense":
        return random_call(device, dtype, (batch, tokens), (batch, tokens + 11), window=128, q_offset=tokens - 30)
    mask = padding_mask(tokens + 11, *[(3 * row, tokens) for row in range(batch)])
    options = {"window": 128, "key_mask": mask, "q_offset": torch.arange(batch)}
    return random_call(device, dtype, (batch, tokens), (batch, tokens + 11), **options)


def op_arguments(call, backend):
    options = call.options
    offset = options.get("q_offset")
    offsets, offset = (offset, None) if isinstance(offset, torch.Tensor) else (None, offset)
    batching = options.get("key_mask"), offsets, options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    return (*call.inputs, *batching, None, offset, options["window"] - 1, 0, None, 0.0, None, backend)


@pytest.mark.parametrize("layout", ["dense", "masked", "packed"])
def test_opcheck(layout, backend, device, half):
    call = call_of(layout, device, half, tokens=20)
    arguments = op_arguments(call, backend)
    backward_arguments = (*OPS.attention(*arguments), call.dout, call.dlse, *arguments)
    assert set(torch.library.opcheck(OPS.attention_backward, backward_arguments).values()) == {"SUCCESS"}
    for x in call.inputs:
        x.requires_grad_()
    assert set(torch.library.opcheck(OPS.attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["dense", "masked", "packed"])
def test_one_graph_serves_every_size(layout, backend, device, half):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, tokens, stance in ((3, 37, "default"), (4, 50, "fail_on_recompile"), (6, 21, "fail_on_recompile")):
        call = call_of(layout, device, half, batch, tokens)
        with torch.compiler.set_stance(stance):
            assert_identical(call.run(backend, compiled), call.run(backend))


def test_inductor(backend, device, half):
    """Inductor trusts the fake tensors' strides, and may lay out the op's inputs as it likes."""

    def layer(q, k, v, sinks, **options):
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        out, lse = attend(q, k, v, sinks, **options)
        return out * 2, lse * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for batch, tokens in ((3, 37), (4, 50)):
        call = call_of("masked", device, half, batch, tokens)
        call.options["scale"] = 0.05
        assert_identical(call.run(backend, compiled), call.run(backend, layer))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_options_may_change(dynamic):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for window, scale, softcap, causal in ((3, 0.1, None, True), (9, 0.2, 2.0, True), (1, 0.3, 3.0, False)):
        options = {"window": window, "scale": scale, "softcap": softcap, "causal": causal}
        call = random_call("cpu", torch.float32, (2, 12), dim=8, **options)
        call.check(call.run("auto", compiled))


def test_compiled_dropout_draws_a_new_mask_and_keeps_it_for_backward(device):
    """`out` is linear in v, so `<out, dout> = <v, dv>` exactly when both passes drop the same weights."""
    compiled = torch.compile(attend, fullgraph=True)
    call = random_call(device, torch.float64, (2, 30), dim=8, dropout_p=0.5)
    first, second = call.run("auto", compiled), call.run("auto", compiled)
    assert not torch.equal(first["out"], second["out"])
    torch.testing.assert_close((first["out"] * call.dout).sum(), (call.v * first["dv"]).sum())


def test_export_with_a_dynamic_length():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, sinks):
            return attention(q, k, v, sinks, window=8, q_offset=k.shape[1] - q.shape[1])

    queries, keys = {1: torch.export.Dim("queries", max=4096)}, {1: torch.export.Dim("keys", max=4096)}
    example, other = (random_call("cpu", torch.float32, (2, n), (2, n + 9), dim=8).inputs for n in (5, 31))
    program = torch.export.export(Layer(), example, dynamic_shapes=(queries, keys, keys, None))
    oracle.check({"out": program.module()(*other)}, *other, window=8)


def test_meta_tensors():
    call = random_call("meta", torch.bfloat16, (2, 5), (2, 9), dim=16, v_dim=8)
    shapes = {name: tuple(x.shape) for name, x in call.run("auto").items()}
    assert (shapes["out"], shapes["lse"], shapes["dk"]) == ((2, 5, 10, 8), (2, 10, 5), (2, 9, 2, 16))


def test_autocast_rounds_q_k_and_v_and_nothing_else(backend, device, half):
    """Backward runs inside the block too, which must change nothing."""
    call = random_call(device, half, (2, 40), window=128)
    expected = call.run(backend)
    with torch.autocast(device.type, dtype=half):
        results = call.replace(q=call.q.float(), k=call.k.float()).run(backend)
    assert [results[name].dtype for name in ("out", "dq", "dv")] == [half, torch.float32, half]
    assert_identical({name: x.to(expected[name].dtype) for name, x in results.items()}, expected)


def test_autocast_when_compiled_and_in_float64():
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    for dtype, expected in ((torch.float32, torch.float16), (torch.float64, torch.float64)):
        q, k, v, sinks = random_call("cpu", dtype, (1, 9), dim=8).inputs
        with torch.autocast("cpu", dtype=torch.float16):
            out = compiled(q, k, v, sinks)
        assert torch.equal(out, attention(q.to(expected), k.to(expected), v.to(expected), sinks))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_activation_checkpointing(dropout_p, backend, device, half):
    call = random_call(device, half, (2, 40), dim=64, dropout_p=dropout_p)
    torch.manual_seed(1)
    expected = call.run(backend)
    torch.manual_seed(1)
    call.check_repeat(call.run(backend, partial(checkpoint, attend, use_reentrant=False)), expected, backend)


def test_inference_mode(backend, device, half):
    call = random_call(device, half, (2, 40), window=128)
    with torch.inference_mode(), skip_if_refused(backend):
        out, lse = attend(call.q, call.k.clone(), call.v, call.sinks.requires_grad_(), window=128, backend=backend)
    assert not out.requires_grad
    call.check({"out": out, "lse": lse})


def test_a_second_derivative_is_refused():
    q, k, v, sinks = random_call("cpu", torch.float32, (1, 4), dim=8).inputs
    (dq,) = torch.autograd.grad(attention(q.requires_grad_(), k, v, sinks).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize(
    "make",
    [
        partial(random_call, q_shape=(2, 20)),
        partial(random_call, q_shape=(2, 20), k_shape=(2, 9), window=4),
        partial(random_call, q_shape=(2, 9), k_shape=(2, 20), window=4, causal=False, q_offset=14),
        partial(random_call, q_shape=(2, 9), k_shape=(2, 20), window=6, q_offset=torch.tensor([-3, 8])),
        partial(packed_call, q_lengths=[5, 0, 11], k_lengths=[9, 4, 7], after=2),
    ],
)
def test_flops_count_the_visible_scores(make):
    call = make("cpu", torch.float32, dim=16, v_dim=8)
    lse = oracle.reference(torch.zeros_like(call.q), call.k, call.v, **call.options)["lse"]
    scores = round(lse.exp().sum().item())
    with FlopCounterMode(display=False) as counter:
        call.run("auto")
    expected = {OPS.attention: 2 * scores * (16 + 8), OPS.attention_backward: 2 * scores * (3 * 16 + 2 * 8)}
    assert counter.get_flop_counts()["Global"] == expected


def test_flops_of_packed_input_without_values():
    call = packed_call("meta", torch.float32, [4, 6], dim=8)
    with FlopCounterMode(display=False) as counter:
        attend(*call.inputs, **call.options)
    assert counter.get_total_flops() == 2 * 10 * 55 * (8 + 8)


def test_the_package_works_without_triton_and_transformers():
    script = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch
from granite_swa_kernels import attention
x = torch.ones(1, 1, 1, 8)
print(attention(x, x, x).sum().item())
attention(x, x, x, backend="triton")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.strip() == "8.0"
    assert "Triton is not installed" in done.stderr.splitlines()[-1]


def test_importing_the_package_hooks_nothing_and_flops_count():
    script = """
import sys, torch
before, finders = set(sys.modules), list(sys.meta_path)
from granite_swa_kernels import attention
print(*sorted((set(sys.modules) - before) & {"transformers", "vllm", "sympy", "torch._dynamo"}), end="")
assert sys.meta_path == finders
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    attention(*torch.ones(3, 1, 1, 1, 8))
print(counter.get_total_flops())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.strip() == "32", done.stderr
