"""`apply_rope` against complex multiplication in float64, and what its kernel moves."""

import math
import re

import pytest
import torch

from granite_swa_kernels import apply_rope
from granite_swa_kernels.backends import dispatch, registry
from granite_swa_kernels.backends.problem import RopeProblem
from granite_swa_kernels.ops import rope
from tests.support import poisoned_allocations


@pytest.fixture(params=registry.names("rope"))
def backend(request):
    if request.param != "eager":
        request.getfixturevalue("kernels")
    return request.param


def inputs(device, dtype, batch=2, tokens=13, heads=(20, 4), dim=128, table_rows=None, table_dtype=None):
    q, k = (torch.randn(batch, tokens, count, dim, device=device).to(dtype) for count in heads)
    angles = 7 * torch.rand(table_rows or batch, tokens, dim // 2, device=device)
    # Some kinds of RoPE scale their tables, so the opposite rotation is not the inverse.
    return q, k, (1.3 * angles.cos()).to(table_dtype or dtype), (1.3 * angles.sin()).to(table_dtype or dtype)


def assert_rotated(result, x, cos, sin):
    """Within one rounding of the result, and those of the two wide products that make it."""
    exact = torch.complex(*x.double().chunk(2, -1)) * torch.complex(cos.double(), sin.double())[:, :, None]
    wanted, size = torch.cat([exact.real, exact.imag], -1), exact.abs().repeat(1, 1, 1, 2)
    stored, wide = torch.finfo(x.dtype), torch.finfo(torch.promote_types(x.dtype, torch.float32))
    assert (result.dtype, result.shape, result.is_contiguous()) == (x.dtype, x.shape, True)
    assert ((result - wanted).abs() <= stored.eps / 2 * (wanted.abs() + stored.tiny) + 2 * wide.eps * size).all()


def verify(q, k, cos, sin, function=apply_rope, **options):
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    upstream = torch.randn_like(q), torch.randn_like(k)
    with poisoned_allocations():
        results = function(q, k, cos, sin, **options)
        gradients = torch.autograd.grad(results, (q, k), upstream)
    for result, x, gradient, dx in zip(results, (q, k), gradients, upstream, strict=True):
        assert_rotated(result, x, cos, sin)
        assert_rotated(gradient, dx, cos, -sin)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({}, id="granite-2b", marks=pytest.mark.sanitizer),
        pytest.param({"table_rows": 1}, id="one-table"),
        pytest.param({"tokens": 107, "table_rows": 1}, id="several-blocks"),
        pytest.param({"tokens": 1, "batch": 3}, id="decode"),
        pytest.param({"tokens": 0}, id="empty"),
        pytest.param({"table_dtype": torch.float32}, id="autocast"),
        pytest.param({"heads": (64, 8), "dim": 64}, id="gpt-oss"),
        pytest.param({"heads": (3, 1), "dim": 80, "dtype": torch.float32}, id="float32-d80"),
    ],
)
def test_results_and_gradients(shape, backend, device, half):
    verify(*inputs(device, **{"dtype": half, **shape}), backend=backend)


def test_any_strides(backend, device, half):
    q, k, cos, sin = inputs(device, half)
    fused = torch.cat([q, k, torch.full_like(k, math.nan)], dim=2)
    verify(fused[:, :, :20], fused[:, :, 20:24], cos.repeat(1, 1, 2)[..., :64], sin, backend=backend)
    misaligned = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    verify(q.transpose(1, 2).contiguous().transpose(1, 2), misaligned, cos.mT.contiguous().mT, sin, backend=backend)


def test_rows_past_32_bit_offsets(backend, device, half):
    q, k, cos, sin = inputs(device, half, tokens=2)
    far = q.new_empty(2**31 + q[0].numel()).as_strided(q.shape, (2**31, *q.stride()[1:])).copy_(q)
    assert_rotated(apply_rope(far, k, cos, sin, backend=backend)[0], q, cos, sin)


@pytest.mark.parametrize(("dtype", "dim", "reason"), [(torch.float64, 16, "float64"), (torch.float32, 10, "of 16")])
def test_what_the_kernel_refuses_auto_runs(dtype, dim, reason, kernels, device):
    arguments = inputs(device, dtype, dim=dim)
    verify(*arguments)
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot run this call: .*{reason}"):
        apply_rope(*arguments, backend="triton")


def test_one_launch_moves_each_byte_once_in_16_byte_accesses(kernels, runner):
    if runner != "ptxsim":
        pytest.skip("needs the simulator")
    q, k, cos, sin = inputs("cpu", torch.bfloat16, tokens=64, table_rows=1)
    verify(q, k, cos, sin, backend="triton")
    moved, tables = q.nbytes + k.nbytes, cos.nbytes + sin.nbytes
    assert len(kernels.launches) == 2
    for launch in kernels.launches:
        assert (launch.unique_read_bytes, launch.unique_written_bytes) == (moved + tables, moved)
        assert launch.written_bytes == moved
        assert launch.read_bytes <= 1.25 * moved  # The four rows of a warp share one read of the tables.
        assert set(re.findall(r"(?:ld|st)\.global\S*", launch.ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}
        assert (launch.spills, launch.shared_bytes) == (0, 0)
        assert max(launch.h100_bounds, key=launch.h100_bounds.get) == "dram"


def test_one_compile_serves_every_size_and_both_directions(kernels, runner, device, half, monkeypatch):
    if runner == "interpreter":
        pytest.skip("the interpreter compiles nothing")
    apply_rope(*inputs(device, half), backend="triton")
    compiles = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **details: compiles.append(details))
    for batch, tokens, table_rows in ((1, 1, 1), (16, 1, 16), (1, 32, 1), (3, 7, 1)):
        verify(*inputs(device, half, batch, tokens, table_rows=table_rows), backend="triton")
    assert compiles == []


def test_opcheck(backend, device, half):
    q, k, cos, sin = inputs(device, half)
    arguments = q.requires_grad_(), k.requires_grad_(), cos, sin, False, backend
    assert set(torch.library.opcheck(rope.rope, arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_every_size(backend, device, half):
    torch.compiler.reset()
    compiled = torch.compile(apply_rope, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, tokens, stance in ((3, 5, "default"), (6, 9, "fail_on_recompile")):
        q, k, cos, sin = inputs(device, half, batch, tokens)
        with torch.compiler.set_stance(stance):
            results = compiled(q.requires_grad_(), k, cos, sin, backend=backend)
        assert_rotated(results[1], k, cos, sin)
        assert_rotated(torch.autograd.grad(results[0], q, q)[0], q, cos, -sin)


@pytest.mark.parametrize("packed", [False, True])
def test_packed_tensors_and_tables_without_a_batch(packed):
    q, k, cos, sin = inputs("cpu", torch.float32, batch=2 - packed, dim=8, table_rows=1)

    def without_batch(q, k, cos, sin):
        if not packed:
            return apply_rope(q, k, cos[0], sin[0])
        return tuple(x[None] for x in apply_rope(q[0], k[0], cos[0], sin[0]))

    verify(q, k, cos, sin, without_batch)


def test_second_derivatives_and_one_input_alone():
    q, k, cos, sin = inputs("cpu", torch.float64, 1, 2, (2, 1), 4)
    assert torch.autograd.gradgradcheck(lambda q: apply_rope(q, k, cos, sin)[0] ** 2, q.requires_grad_())


def test_autocast_changes_nothing(device):
    with torch.autocast(device.type, torch.bfloat16):
        verify(*inputs(device, torch.float32, dim=8))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q.tolist(), TypeError, "q must be a tensor"),
        ("q", lambda q: q.long(), TypeError, "q must have dtype"),
        ("q", lambda q: q[0], ValueError, r"differ only in heads, got shapes \[13, 20, 128\]"),
        ("k", lambda k: k[:, 1:], ValueError, r"differ only in heads, got shapes .* and \[2, 12, 4, 128\]"),
        ("k", lambda k: k.half(), TypeError, "k must have dtype torch.float32"),
        ("cos", lambda cos: cos.repeat(1, 1, 2), ValueError, r"cos must have shape \[1, 13, 64\] or \[2, 13, 64\]"),
        ("sin", lambda sin: sin.to("meta"), ValueError, "sin is on meta"),
        ("sin", lambda sin: sin.requires_grad_(), NotImplementedError, "no gradient for cos and sin"),
        ("backend", lambda _: "hopper", ValueError, "backend must be one of 'auto', 'eager', 'triton'"),
    ],
)
def test_bad_input(name, change, error, message):
    arguments = dict(zip(("q", "k", "cos", "sin"), inputs("cpu", torch.float32), strict=True))
    with pytest.raises(error, match=message):
        apply_rope(**arguments | {name: change(arguments.get(name))})


def test_an_odd_head_dim_and_forward_mode_are_refused():
    with pytest.raises(ValueError, match="multiple of 2 up to 256, got 7"):
        apply_rope(*inputs("cpu", torch.float32, dim=7))
    q, *rest = inputs("cpu", torch.float32)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        apply_rope(torch.autograd.forward_ad.make_dual(q, q), *rest)


@pytest.mark.gpu
def test_auto_takes_the_kernel_on_a_gpu(device, sized):
    q, k, cos, sin = inputs(device, torch.bfloat16, 3, sized(13, 3001))
    assert dispatch.choose("rope", RopeProblem(q, k, cos, sin, 1.0), "auto") == "triton"
    verify(q, k, cos, sin)
