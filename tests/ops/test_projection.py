"""The projection of one token against float64, what its kernel moves, and what it does before it waits."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from granite_swa_kernels.backends import registry
from granite_swa_kernels.backends.problem import ProjectionProblem
from granite_swa_kernels.ops.projection import PROJECT, project
from tests.support import assert_every_warp_waits, poisoned_allocations

MATRICES = "weight", "gate", "k_weight", "v_weight"
# The 2b model's widths, with fewer rows, and the pairs of rows and the warps that were timed.
TIMED = {
    "qkv": ({"width": 2560, "rows": 256, "k_rows": 128, "dim": 128}, 2, 2),
    "output": ({"width": 2560, "rows": 64, "residual": True}, 2, 2),
    "gate": ({"width": 2560, "rows": 64, "gate": True}, 1, 2),
    "down": ({"width": 8192, "rows": 64, "residual": True}, 1, 16),
    "head": ({"width": 2560, "rows": 64}, 1, 1),
}
OTHERS = {
    "no-rope": {"width": 600, "rows": 6, "k_rows": 2},
    "odd-pairs": {"width": 72, "rows": 12, "k_rows": 6, "dim": 6},
    "odd-residual": {"width": 517, "rows": 7, "residual": True},
    "odd-head": {"width": 3, "rows": 5},
    "float16": {"width": 40, "rows": 3, "gate": True, "dtype": torch.float16},
}


@pytest.fixture(params=registry.names("project"))
def backend(request):
    if request.param != "eager":
        request.getfixturevalue("kernels")
    return request.param


@pytest.fixture
def simulator(kernels, runner):
    if runner != "ptxsim":
        pytest.skip("needs the simulator")
    return kernels


def problem(device, dtype, width, rows, k_rows=0, dim=0, gate=False, residual=False, backend="triton"):
    def normal(*shape):
        return (torch.randn(shape, device=device) / shape[-1] ** (len(shape) / 2 - 0.5)).to(dtype)

    given = {"residual": normal(rows)} if residual else {"norm": 1 + normal(width), "eps": 0.25}
    given |= {"gate": normal(rows, width)} if gate else {}
    given |= {"k_weight": normal(k_rows, width), "v_weight": normal(k_rows, width)} if k_rows else {}
    angles = 7 * torch.rand(dim // 2, device=device)
    given |= {"cos": angles.cos(), "sin": angles.sin()} if dim else {}
    return ProjectionProblem(3 * normal(width), normal(rows, width), gain=0.28, early=True, backend=backend, **given)


def exact(a):
    a = a._make(x.double() if isinstance(x, torch.Tensor) else x for x in a)
    x = a.gain * (a.x if a.norm is None else a.x / (a.x.square().mean() + a.eps).sqrt() * a.norm)
    if a.k_weight is None:
        return a.weight @ x * (1 if a.gate is None else F.silu(a.gate @ x)) + (0 if a.residual is None else a.residual)
    both = torch.cat([a.weight, a.k_weight]) @ x
    if a.cos is not None:
        turned = torch.complex(*both.view(-1, 2, len(a.cos)).unbind(1)) * torch.complex(a.cos, a.sin)
        both = torch.cat([turned.real, turned.imag], 1).flatten()
    return torch.cat([both, a.v_weight @ x])


def verify(a):
    """Within one rounding of the result, and those of the float32 sums."""
    with poisoned_allocations():
        result = project(a)
    assert result.dtype == a.x.dtype
    torch.testing.assert_close(result.double(), exact(a), rtol=torch.finfo(a.x.dtype).eps / 2, atol=2e-6)


@pytest.mark.parametrize("name", [pytest.param("qkv", marks=pytest.mark.sanitizer), *list(TIMED)[1:], *OTHERS])
def test_results(name, backend, device, half):
    sizes = TIMED[name][0] if name in TIMED else OTHERS[name]
    verify(problem(device, **{"dtype": half, "backend": backend, **sizes}))


@pytest.mark.parametrize("name", TIMED)
def test_one_launch_reads_each_weight_once_with_the_timed_tile(name, simulator):
    sizes, pairs, warps = TIMED[name]
    a = problem("cpu", torch.bfloat16, **sizes)
    out = project(a)
    (launch,) = simulator.launches
    assert launch.unique_read_bytes == sum(x.nbytes for x in a if isinstance(x, torch.Tensor))
    assert launch.unique_written_bytes == out.nbytes
    assert (launch.grid[0] * pairs * (1 if name == "gate" else 2), launch.block[0]) == (len(out), 32 * warps)
    assert {x for x in re.findall(r"ld\.global\S*", launch.ptx) if "evict_first" in x and "v4" not in x} == set()
    assert launch.spills == 0


@pytest.mark.parametrize("name", TIMED)
def test_before_it_waits_it_reads_only_weights_and_stores_nothing(name, simulator):
    a = problem("cpu", torch.bfloat16, **TIMED[name][0])
    project(a)
    simulator.until_wait = True
    project(a)
    whole, early = simulator.launches
    weights = sum(x.nbytes for x in map(a._asdict().get, MATRICES) if x is not None)
    assert (early.unique_read_bytes, early.written_bytes, early.atomic_bytes) == (weights, 0, 0)
    assert_every_warp_waits(whole)


@pytest.mark.parametrize(("arch", "early"), [("sm_80", True), ("sm_90", False)])
def test_it_starts_early_only_if_asked_and_from_sm_90(arch, early, simulator):
    import ptxsim

    with ptxsim.device(arch) as other:
        verify(problem("cpu", torch.bfloat16, **OTHERS["odd-head"])._replace(early=early))
    assert ("griddepcontrol" in other.launches[0].ptx, other.launches[0].dependent) == (False, False)


@pytest.mark.gpu
def test_what_the_kernel_refuses_auto_runs(device, half):
    a = problem(device, half, **OTHERS["odd-pairs"])
    for refused in (a._replace(weight=a.weight.T.contiguous().T), problem(device, torch.float32, 8, 8)):
        with pytest.raises(RuntimeError, match="contiguous 16-bit weights only"):
            project(refused)
        verify(refused._replace(backend="auto"))
    verify(a._replace(x=a.x.repeat_interleave(2)[::2], cos=a.cos.repeat(2)[3:]))


def test_it_is_an_op(backend, device, half):
    a = problem(device, half, backend=backend, **OTHERS["odd-pairs"])
    assert set(torch.library.opcheck(PROJECT.overload, tuple(a)).values()) == {"SUCCESS"}
    with FlopCounterMode(display=False) as counter, torch.autocast(device.type, torch.bfloat16):
        out = project(a._replace(gain=1))
    assert torch.equal(out, project(a._replace(gain=1.0)))
    assert counter.get_total_flops() == 2 * 24 * 72


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[None], ValueError, r"x and weight must be \[width\] and \[rows, width\]"),
        ("weight", lambda x: x.half(), TypeError, "weight must have dtype torch.float32"),
        ("weight", lambda x: x[1:], ValueError, "whole heads of 6, got 11 and 6 rows"),
        ("weight", lambda x: x.requires_grad_(), NotImplementedError, "no gradient"),
        ("norm", lambda x: x[1:], ValueError, r"norm must have shape \[72\]"),
        ("v_weight", lambda x: x[1:], ValueError, r"v_weight must have shape \[6, 72\]"),
        ("sin", lambda x: None, ValueError, "must be given together"),
        ("residual", lambda x: torch.ones(12), ValueError, "exclude each other"),
    ],
)
def test_bad_input(name, change, error, message):
    a = problem("cpu", torch.float32, backend="auto", **OTHERS["odd-pairs"])
    with pytest.raises(error, match=message):
        project(a._replace(**{name: change(getattr(a, name))}))
