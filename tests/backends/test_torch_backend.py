"""`backend="torch"`. Without a GPU, torch's CPU flash kernel stands behind the calls that FlashAttention-2 gets."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from granite_swa_kernels import attention
from granite_swa_kernels.backends.torch import libraries
from granite_swa_kernels.ops.arguments import Attention
from granite_swa_kernels.ops.checks import checked_problem
from tests.support import LAYOUTS, attend, packed_call, padding_mask, random_call

DENSE = {
    "causal": (70, 70, {}),
    "fewer queries": (9, 70, {}),
    "one query": (1, 70, {}),
    "rows with no key": (70, 9, {}),
    "every key": (20, 70, {"causal": False}),
    "window": (70, 70, {"window": 20}),
    "window, rows with no key": (70, 40, {"window": 20}),
    "head dim 72": (70, 70, {"dim": 72, "scale": 0.3}),
}


@pytest.fixture(autouse=True)
def _never_refused(monkeypatch):
    monkeypatch.setattr("tests.support.MAY_REFUSE", ())


ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@ON_BOTH
@pytest.mark.parametrize("case", DENSE)
def test_dense(case, device, half):
    queries, keys, options = DENSE[case]
    call = random_call(device, half, (2, queries), (2, keys), **options).replace(dlse=None)
    for sinks in (call.sinks, None, call.sinks.where(call.sinks > 2, -math.inf)):
        call.replace(sinks=sinks).verify("torch")


@ON_BOTH
@pytest.mark.parametrize("causal", [True, False])
def test_packed(causal, device, half):
    """Empty sequences, rows with no key, keys with no query, and NaN in the rows of no sequence."""
    call = packed_call(device, half, [30, 0, 9, 5, 1], [30, 4, 3, 0, 20], before=3, after=7, causal=causal)
    call.dlse = None
    expected = call.verify("torch")
    q, dout = call.q.clone(), call.dout.clone()
    q[:3] = q[-7:] = dout[:3] = dout[-7:] = math.nan
    call.check_repeat(call.replace(q=q, dout=dout).run("torch"), expected, "torch")


def test_wild_cu_seqlens_reach_the_kernel_in_order_and_in_bounds():
    q, cu = torch.zeros(10, 1, 8), torch.tensor([-4, 7, 2, 2**40, 9])
    problem = checked_problem(Attention(q, q, q, *[None] * 3, cu, cu, *[None] * 5, 0.0, None, "torch"))
    cu_q, cu_k, *_ = libraries._flash_sizes(problem)
    assert (cu_q.tolist(), cu_k.tolist()) == ([0, 0, 0, 7, 7, 10, 10, 10, 10], [0, 0, 0, 7, 7, 10, 10, 10, 10])


@pytest.mark.parametrize("layout", ["heads-first", "misaligned", "token-broadcast"])
def test_strides(layout, device, half):
    call = random_call(device, half, (2, 70)).replace(dlse=None)
    call = call.replace(**{name: LAYOUTS[layout](getattr(call, name)) for name in ("q", "k", "dout")})
    results = call.run("torch")
    call.check(results)
    assert all(x.is_contiguous() for x in results.values())


def test_compiled(device, half):
    call = random_call(device, half, (2, 70)).replace(dlse=None)
    call.verify(
        "torch",
        torch.compile(
            lambda *x, **y: (attention(*x, **y), attend(*x, **y)[1].detach()), backend="aot_eager", fullgraph=True
        ),
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"softcap": 1.0}, "no dropout or softcap"),
        ({"scale": -1.0}, "positive scale"),
        ({"v_dim": 64}, "equal head dims"),
        ({"key_mask": padding_mask(30, (0, 30))}, "no key_mask"),
        ({"q_offset": 3}, "last query at the last key"),
        ({"window": 5, "causal": False}, "only causal windows"),
        ({"window": 5}, "keys that no query sees"),
        ({}, "no gradient for the LSE"),
    ],
)
def test_what_it_lacks_is_refused(options, reason, device, half):
    with pytest.raises(RuntimeError, match=reason):
        random_call(device, half, (1, 20), (1, 30), **options).run("torch")


@pytest.mark.parametrize("library", ["CUDNN", "FLASH", "packed FLASH"])
def test_the_gpu_calls_fit_torchs_schemas_and_shapes(library, monkeypatch):
    with FakeTensorMode():
        q, k = (torch.empty(2, 128, heads, 64, dtype=torch.bfloat16, device="cuda") for heads in (10, 2))
        cu = None
        if library == "packed FLASH":
            q, k, cu = q.flatten(0, 1), k.flatten(0, 1), torch.empty(3, dtype=torch.int32, device="cuda")
            monkeypatch.setattr(libraries, "_flash_sizes", lambda problem: (cu, cu, 256, 256, 0.0, True))
        problem = checked_problem(
            Attention(q, k, k, *[None] * 3, cu, cu, None, None, None, 0, None, 0.0, None, "torch")
        )
        forward, backward = getattr(libraries, library.split()[-1])
        out, lse = forward(problem)
        assert (out.shape, lse.mT.shape) == (q.shape, q.shape[:-1])
        assert [x.shape for x in backward(problem, out, lse, out)] == [q.shape, k.shape, k.shape]


@pytest.mark.gpu
@pytest.mark.core
def test_auto_takes_it_for_full_layers_off_hopper(recorded):
    if recorded is None or torch.cuda.get_device_capability() == (9, 0):
        pytest.skip("needs a simulated GPU other than sm_90")

    def kernels(call):
        recorded.launches.clear()
        call.verify("auto")
        return [launch.name for launch in recorded.launches][1:-1]

    ours, theirs = ["backward_queries", "backward_keys"], ["row_statistics"]
    full = random_call("cuda", torch.bfloat16, (2, 150), heads=(5, 1))
    assert kernels(full.replace(dlse=None)) == theirs
    assert kernels(full) == ours
    assert kernels(full.replace(dlse=None, options={"window": 128})) == ours
    assert kernels(packed_call("cuda", torch.bfloat16, [1030], heads=(5, 1)).replace(dlse=None)) == theirs
    assert kernels(packed_call("cuda", torch.bfloat16, [50, 50], heads=(5, 1)).replace(dlse=None)) == ours
    torch.use_deterministic_algorithms(True)
    try:
        assert kernels(full.replace(dlse=None)) == ours
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [pytest.param("CUDNN_ATTENTION", marks=pytest.mark.real_gpu("cuDNN")), "FLASH_ATTENTION"]
)
def test_each_of_torchs_kernels_in_a_cuda_graph(kernel, device, sized, monkeypatch):
    from .test_gpu import capture

    monkeypatch.setattr("tests.support.MAY_REFUSE", ("torch",))
    call = random_call(device, torch.bfloat16, (2, sized(70, 3001)), heads=(20, 4)).replace(dlse=None)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        graph, results = capture(lambda: call.run("torch"))
    call.q.normal_()
    graph.replay()
    call.check(results)
