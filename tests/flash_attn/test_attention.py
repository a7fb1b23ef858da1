"""`granite_swa_kernels.flash_attn` against the oracle, and against FlashAttention where a GPU can run it."""

import inspect
import itertools
import math

import pytest
import torch

from granite_swa_kernels import flash_attn, oracle
from granite_swa_kernels.backends.device import Device
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_varlen_func
from granite_swa_kernels.ops import attention
from tests.support import assert_identical, packed_call, random_call, skip_if_refused

OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "window_size": (20, 20)},  # as transformers passes it
    {"window_size": (20, 3)},
    {"window_size": (0, 0)},
    {"window_size": (-1, 5)},
    {"window_size": (5, -1)},
]


def run(call, library=flash_attn, **options):
    """`out` and the gradients, by the oracle's names."""
    leaves = {name: x.detach().requires_grad_() for name, x in zip("qkv", call.inputs, strict=False)}
    qkv = list(leaves.values())
    if call.sinks is not None:
        options["learnable_sink"] = leaves["sinks"] = call.sinks.detach().requires_grad_()
    if cu := list(call.options.values()):
        out = library.flash_attn_varlen_func(*qkv, *cu, *(int(x.diff().max()) for x in cu), **options)
    else:
        out = library.flash_attn_func(*qkv, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), call.dout)
    return {"out": out.detach()} | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def as_causal(queries, keys, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=None):
    """The oracle's options. A band is a causal window whose queries sit at its right edge."""
    left, right = (queries + keys if side < 0 else side for side in window_size)
    right = 0 if causal else right
    return {"window": left + right + 1, "q_offset": keys - queries + right, "scale": softmax_scale, "softcap": softcap}


def check(results, call, **options):
    if not call.options:
        band = as_causal(call.q.shape[1], call.k.shape[1], **options)
        return oracle.check(results, *call.inputs, dout=call.dout, **band)
    for rows, keys in zip(*(map(slice, x.tolist(), x.tolist()[1:]) for x in call.options.values()), strict=True):
        q, k, v, dout = call.q[None, rows], call.k[None, keys], call.v[None, keys], call.dout[None, rows]
        part = {name: results[name][None, at] for name, at in (("out", rows), ("dq", rows), ("dk", keys), ("dv", keys))}
        oracle.check(part, q, k, v, call.sinks, dout=dout, **as_causal(q.shape[1], k.shape[1], **options))


@pytest.mark.parametrize("options", [*OPTIONS, {"softmax_scale": 0.7, "softcap": 2.0}], ids=str)
@pytest.mark.parametrize("sinks", [True, False])
def test_the_documented_band(options, sinks):
    calls = [
        random_call("cpu", torch.float32, (2, q), (2, k), dim=16) for q, k in ((40, 40), (9, 40), (40, 9), (1, 40))
    ]
    for call in (*calls, packed_call("cpu", torch.float32, [30, 1, 40], [30, 25, 9], dim=16)):
        call = call if sinks else call.replace(sinks=None)
        check(run(call, **options), call, **options)


@pytest.mark.parametrize("options", [OPTIONS[0], *OPTIONS[2:4], *OPTIONS[5:]], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_on_each_backend(options, packed, backend, device, half, monkeypatch):
    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda arguments: attend(arguments._replace(backend=backend)))
    call = packed_call(device, half, [100, 41], [141, 30]) if packed else random_call(device, half, (1, 100), (1, 141))
    with skip_if_refused(backend):
        check(run(call, **options), call, **options)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        (torch.tensor([3, 2]), (3, 2)),
        (tuple(torch.tensor([3, -1])), (3, -1)),
        ((None, None), (-1, -1)),
        ([3, None], (3, -1)),
    ],
    ids=str,
)
def test_every_form_of_a_window(given, same):
    call = random_call("cpu", torch.float32, (1, 12), dim=8)
    assert_identical(run(call, window_size=given), run(call, window_size=same))


@pytest.mark.parametrize("packed", [False, True])
def test_a_right_side_that_covers_the_keys_is_no_limit(packed):
    """With more queries than keys, the first ones would otherwise see nothing."""
    shapes = ([10, 2], [4, 3]) if packed else ((1, 10), (1, 4))
    call = (packed_call if packed else random_call)("cpu", torch.float32, *shapes, dim=8)
    for right in (4, 5):
        check(run(call, window_size=(-1, right)), call)
    check(run(call, window_size=(-1, 3)), call, window_size=(-1, 3))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.item()], ids=["tensor", "item"])
def test_a_graph_may_compute_max_seqlen(form):
    def layer(q, cu):
        longest = form(cu.diff().max())
        return flash_attn_varlen_func(q, q, q, cu, cu.clone(), longest, longest, window_size=(3, 3))

    inputs = torch.randn(12, 2, 16), torch.tensor([0, 5, 12], dtype=torch.int32)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


@pytest.mark.gpu
def test_deterministic_needs_no_triton(monkeypatch, device):
    monkeypatch.setattr("granite_swa_kernels.backends.device.current", lambda: Device(75, 40, "cuda"))
    call = random_call(device, torch.float32, (1, 12), dim=8)
    check(run(call, deterministic=True), call)


def test_arguments_by_position():
    q, k, v, _ = random_call("cpu", torch.float32, (1, 12), dim=8).inputs
    cu, options = torch.tensor([0, 12], dtype=torch.int32), (0.0, 0.5, False, (3, 2), 1.5, None, True, True)
    dense = flash_attn_func(q, k, v, *options)
    packed = flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, 12, 12, *options, None)
    for out, lse, probabilities in (dense, (packed[0][None], packed[1][None], packed[2])):
        oracle.check({"out": out, "lse": lse}, q, k, v, window=6, q_offset=2, scale=0.5, softcap=1.5)
        assert probabilities.shape == (0,)


def test_a_row_that_sees_no_key_has_infinite_lse_unless_there_is_a_sink():
    q, k, v, sinks = random_call("cpu", torch.float32, (1, 5), (1, 2), dim=8).inputs
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[:, :3].any()
    assert (lse == math.inf).all(1).tolist() == [[True, True, True, False, False]]
    lse = flash_attn_func(q, k, v, causal=True, return_attn_probs=True, learnable_sink=sinks)[1]
    torch.testing.assert_close(lse[0, :, 0], sinks)


def test_a_head_dim_that_is_no_multiple_of_8():
    call = random_call("cpu", torch.float32, (2, 20), dim=59)
    check(run(call, causal=True), call, causal=True)


def test_dropout_follows_the_seed():
    call = random_call("cpu", torch.float32, (1, 20), dim=8)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(flash_attn_func(call.q, call.k, call.v, 0.5))
    assert [torch.equal(*pair) for pair in itertools.pairwise(outs)] == [True, False]


def test_compiled():
    call = random_call("cpu", torch.float32, (2, 20), dim=12)
    options = {"window_size": (4, 2), "softcap": 3.0, "learnable_sink": call.sinks, "return_attn_probs": True}
    compiled = torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(*(f(call.q, call.k, call.v, **options) for f in (compiled, flash_attn_func)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alibi_slopes": torch.ones(10)}, NotImplementedError, "alibi_slopes"),
        ({"block_table": torch.ones(1, 1), "dropout_p": 0.5}, NotImplementedError, "dropout with block_table"),
        ({"seqused_k": torch.ones(7).int()}, ValueError, "seqused_k must have shape"),
        ({"return_attn_probs": True, "dropout_p": 0.1}, NotImplementedError, "return_attn_probs with dropout"),
        ({"window_size": 128}, TypeError, "window_size must be a pair"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size must be an integer, got 1.5"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a number"),
        ({"softcap": math.nan}, ValueError, "softcap must be positive and finite"),
        ({"seqused_q": None}, TypeError, "seqused_q"),
    ],
)
def test_what_is_refused_is_named(options, error, message):
    with pytest.raises(error, match=message):
        run(packed_call("cpu", torch.float32, [4], dim=8), **options)


@pytest.mark.gpu
def test_deterministic_gradients(device, sized):
    call = random_call(device, torch.bfloat16, sized((1, 270), (4, 2049)))
    assert_identical(*(run(call, causal=True, deterministic=True) for _ in range(2)))


@pytest.fixture
def installed():
    library = pytest.importorskip("flash_attn")
    if not getattr(library, "__version__", "").startswith("2.8."):
        pytest.skip("needs flash-attn 2.8")
    return library


@pytest.mark.parametrize("name", [name for name in flash_attn.__all__ if "packed" not in name])
def test_the_signatures_are_flash_attns(name, installed):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (flash_attn, installed))
    assert [(x.name, x.default) for x in ours if x.kind != x.KEYWORD_ONLY] == [(x.name, x.default) for x in theirs]


def assert_agree(results, theirs):
    """Each side rounds the weights and its result to bfloat16. One key more or less in a band shows far above that."""
    for name, expected in theirs.items():
        assert (results[name] - expected).float().norm() <= 2**-6 * expected.float().norm(), name


def comparisons(device):
    dense = random_call(device, torch.bfloat16, (2, 100), (2, 141))
    return dense.replace(sinks=None), packed_call(device, torch.bfloat16, [100, 30], [141, 30]).replace(sinks=None)


SEVERAL_KEYS = [x for x in OPTIONS if x != {"window_size": (0, 0)}]  # With one key, dq and dk are rounding alone.


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*SEVERAL_KEYS, {"softmax_scale": 0.05, "softcap": 2.0}], ids=str)
def test_results_are_flash_attns(options, installed, device):
    for call in comparisons(device):
        assert_agree(run(call, **options), run(call, installed, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("options", SEVERAL_KEYS, ids=str)
def test_results_are_those_of_the_flash_attention_inside_torch(options, device):
    left, right = options.get("window_size", (-1, -1))
    band = {"window_size_left": left, "window_size_right": right}
    for call in comparisons(device):
        cu = list(call.options.values()) or [None, None]
        arguments = call.q, call.k, call.v, *cu, 100, 141, 0.0, options.get("causal", False), False
        out = torch.ops.aten._flash_attention_forward.default(*arguments, **band)[0]
        assert_agree(run(call, **options), {"out": out})
