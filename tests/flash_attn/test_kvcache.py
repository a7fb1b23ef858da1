"""`flash_attn_with_kvcache` against `flash_attn_func` on each sequence's own keys, and against flash-attn."""

import pytest
import torch

from granite_swa_kernels.backends import dispatch
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

LENGTHS, SLOTS, DIM = [9, 40], 256, 32
BANDS = [{}, {"causal": True}, {"window_size": (5, 1), "softcap": 2.0, "softmax_scale": 0.5}]


def use_backend(monkeypatch, backend):
    run, names = dispatch.run, {"kvcache": backend, "rope": "eager" if backend == "eager" else "triton"}
    monkeypatch.setattr(dispatch, "run", lambda which, problem, _, *rest: run(which, problem, names[which], *rest))


def arguments(layout, rotary_dim, device="cpu", dtype=torch.float32):
    def normal(*shape):
        return torch.randn(*shape, DIM, device=device).to(dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    found = {"q": normal(2, 3, 4), "k": normal(2, 3, 2), "v": normal(2, 3, 2), "cache_seqlens": integers(LENGTHS)}
    found |= {"k_cache": normal(3, SLOTS, 2), "v_cache": normal(3, SLOTS, 2)}
    indices = {"cache_batch_idx": [2, 0], "block_table": [[2], [0]], "cache_leftpad": [4, 17]}
    if layout:
        found[layout] = integers(indices[layout])
    if rotary_dim:
        angles = 6 * torch.rand(SLOTS, rotary_dim // 2, device=device)
        found |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
    return found


def rotated(x, given, positions, interleaved):
    """As products of complex numbers."""
    if "rotary_cos" not in given:
        return x
    turn = torch.complex(given["rotary_cos"], given["rotary_sin"])[positions, None]
    half, x = turn.shape[-1], x.clone()
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("layout", [None, "cache_batch_idx", "block_table", "cache_leftpad"])
@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(0, True), (DIM, False), (16, True)])
def test_each_sequence_attends_to_its_own_keys(band, layout, rotary_dim, interleaved):
    given, sinks = arguments(layout, rotary_dim), torch.nn.Parameter(torch.randn(4))
    k_cache, v_cache = given["k_cache"].clone(), given["v_cache"].clone()
    options = {"learnable_sink": sinks, **band}
    out, lse = flash_attn_with_kvcache(**given, rotary_interleaved=interleaved, return_softmax_lse=True, **options)
    for b, length in enumerate(LENGTHS):
        row = 2 - 2 * b if layout in ("cache_batch_idx", "block_table") else b
        new = torch.arange(length, length + 3)
        k_cache[row, new], v_cache[row, new] = rotated(given["k"][b], given, new, interleaved), given["v"][b]
        q = rotated(given["q"][b], given, new if band else new[[0, 0, 0]], interleaved)
        keys = slice(given["cache_leftpad"][b] if layout == "cache_leftpad" else 0, length + 3)
        expected = flash_attn_func(
            q[None], k_cache[None, row, keys], v_cache[None, row, keys], return_attn_probs=True, **options
        )
        torch.testing.assert_close((out[b], lse[b]), (expected[0][0], expected[1][0]))
    torch.testing.assert_close((given["k_cache"], given["v_cache"]), (k_cache, v_cache))


def test_a_window_as_wide_as_the_cache_rotates_as_no_window_does():
    given = arguments(None, DIM)
    assert torch.equal(flash_attn_with_kvcache(**given, window_size=(SLOTS, SLOTS)), flash_attn_with_kvcache(**given))


@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(DIM, False), (16, True)])
def test_the_kernels_that_a_gpu_takes(cache_backend, device, half, monkeypatch, rotary_dim, interleaved):
    """On a CPU `auto` is eager, so the other tests reach no kernel."""
    given = arguments("cache_batch_idx", rotary_dim, device, half)
    given |= {"cache_leftpad": given["cache_seqlens"] // 2}
    options = {"rotary_interleaved": interleaved, "window_size": (20, 1)}
    exact = {name: x.double() if x.is_floating_point() else x for name, x in given.items()}
    expected = flash_attn_with_kvcache(**exact, **options), exact["k_cache"], exact["v_cache"]
    use_backend(monkeypatch, cache_backend)
    results = flash_attn_with_kvcache(**given, **options), given["k_cache"], given["v_cache"]
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() <= torch.finfo(half).eps * wanted.norm()


@pytest.mark.parametrize("row", [-1, 3, 2**32, -(2**63)])
def test_a_row_that_the_cache_lacks(row, cache_backend, device, half, monkeypatch):
    """An error on the host. A GPU's values cannot be read, which `is_compiling` stands in for in the simulator."""
    given = arguments(None, 0, device, half) | {"cache_batch_idx": torch.tensor([row, 1], device=device)}
    before = given["k_cache"].clone()
    use_backend(monkeypatch, cache_backend)
    if cache_backend == "eager":
        with pytest.raises(ValueError, match=r"cache_batch_idx must be from 0 to 2|names page"):
            flash_attn_with_kvcache(**given)
    else:
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
        out = flash_attn_with_kvcache(**given)
        assert (out[0].isnan().all(), out[1].isfinite().all()) == (True, True)
        before[1, 40:43] = given["k"][1]
    assert torch.equal(given["k_cache"], before)


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("given", ["block_table", "seqused_k", "both"])
def test_varlen_takes_pages_and_used_lengths(band, given):
    q, (k, v), sinks = torch.randn(8, 4, DIM), torch.randn(2, 3, 32, 2, DIM), torch.randn(4)
    cu_q, used, table = torch.tensor([0, 5, 5, 8]), torch.tensor([9, 4, 30]), torch.randperm(6).view(3, 2)
    cu_k, options = torch.tensor([0, 9, 13, 43]), {"learnable_sink": sinks, "return_attn_probs": True, **band}
    keys = [x[torch.arange(32) < used[:, None]] for x in (k, v)]
    expected = flash_attn_varlen_func(q, *keys, cu_q, cu_k, 5, 30, **options)
    if given == "seqused_k":
        keys, cu_k = [x.flatten(0, 1) for x in (k, v)], 32 * torch.arange(4)
    else:
        keys, options["block_table"] = [x.view(6, 16, 2, DIM)[table.flatten().argsort()] for x in (k, v)], table
    options["seqused_k"] = None if given == "block_table" else used
    results = flash_attn_varlen_func(q, *keys, cu_q, None if given == "both" else cu_k, 5, 30, **options)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("length", [None, 20])
def test_lengths_may_be_an_int_or_absent(length):
    q, k, v = (arguments(None, 0)[name][:2] for name in ("q", "k_cache", "v_cache"))
    expected = flash_attn_func(q, k[:, :length], v[:, :length])
    torch.testing.assert_close(flash_attn_with_kvcache(q, k, v, cache_seqlens=length), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"rotary_sin": None}, "must be given together"),
        ({"k": None, "v": None}, "and with k and v"),
        ({"rotary_cos": torch.ones(9, 8), "rotary_sin": torch.ones(9, 8)}, "each of the cache's 256 slots"),
        ({"cache_leftpad": torch.zeros(3).int()}, r"cache_leftpad must have shape \[2\]"),
        ({"block_table": torch.zeros(2, 1).int()}, "cache_batch_idx cannot be combined with block_table"),
        ({"alibi_slopes": torch.ones(4)}, "alibi_slopes"),
        ({"v_cache": None, "cache_batch_idx": None}, "v_cache must be a tensor"),
        ({"block_table": [[0], [1]], "cache_batch_idx": None}, "block_table must be a tensor"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        flash_attn_with_kvcache(**arguments("cache_batch_idx", 16) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("layout", ["cache_batch_idx", "block_table", "cache_leftpad"])
def test_results_are_flash_attns(band, layout, device):
    theirs = pytest.importorskip("flash_attn.flash_attn_interface").flash_attn_with_kvcache
    given = arguments(layout, 16, device, torch.bfloat16)
    copies = {name: x.clone() for name, x in given.items()}
    ours = flash_attn_with_kvcache(**given, **band), given["k_cache"]
    for result, expected in zip(ours, (theirs(**copies, **band), copies["k_cache"]), strict=True):
        assert (result - expected).float().norm() <= 2**-6 * expected.float().norm()
