"""Dtypes, head dims, group sizes, strides, sinks, scale and softcap, on every backend."""

import math

import pytest
import torch

from granite_swa_kernels import oracle
from tests.caches import cache_call
from tests.support import LAYOUTS, assert_identical, attend, heads_first, packed_call, padding_mask, random_call


@pytest.mark.parametrize("window", [128, None])
def test_float32_is_not_rounded_to_tf32(window, backend, device):
    random_call(device, torch.float32, (2, 150), heads=(4, 2), dim=64, window=window).verify(backend)


@pytest.mark.parametrize(("queries", "keys"), [(3000, 20), (20, 6000)])
def test_long_sums_in_float32_are_as_accurate_as_torchs(queries, keys, backend, device):
    call = random_call(device, torch.float32, (1, queries), (1, keys), heads=(4, 2), dim=64, causal=False)
    call.replace(v=call.v + 1).verify(backend)


@pytest.mark.parametrize("window", [9, None])
def test_float64(window, device):
    results = random_call(device, torch.float64, (2, 70), dim=16, window=window).verify("auto")
    assert results["out"].dtype == results["lse"].dtype == torch.float64


@pytest.mark.parametrize(
    ("dim", "v_dim", "heads", "window"),
    [(8, 8, (6, 2), 20), (40, 24, (7, 1), None), (96, 200, (4, 2), 128), (256, 256, (2, 1), None)],
    ids=str,
)
def test_head_dims(dim, v_dim, heads, window, backend, device, half):
    random_call(device, half, (2, 139), heads=heads, dim=dim, v_dim=v_dim, window=window).verify(backend)


@pytest.mark.parametrize(("heads", "tokens", "window"), [((3, 3), 301, 128), ((150, 1), 9, None)], ids=["1", "150"])
def test_group_sizes(heads, tokens, window, backend, device, half):
    random_call(device, half, (2, tokens), heads=heads, dim=64, window=window).verify(backend)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [128, None])
def test_strides_change_no_bit(window, layout, backend, device, half):
    call = random_call(device, half, (2, 45), (2, 140), window=window)
    strided = {name: LAYOUTS[layout](getattr(call, name)) for name in ("q", "k", "v", "dout")}
    strided |= {"sinks": call.sinks.repeat_interleave(2)[::2], "dlse": call.dlse.mT.contiguous().mT}
    results = call.replace(**strided).run(backend)
    call = call.replace(**{name: x.contiguous() for name, x in strided.items()})
    if backend == "eager":  # The BLAS library picks its order of summation by strides.
        call.check(results)
    else:
        call.check_repeat(results, call.run(backend), backend)


def test_strided_key_mask_and_offsets(backend, device, half):
    mask, offsets = (torch.rand(200, 3, device=device) < 0.8).T, torch.arange(0, 180, 30, device=device)[::2]
    random_call(device, half, (3, 50), (3, 200), window=128, key_mask=mask, q_offset=offsets).verify(backend)


def test_packed_slices_of_one_projection(backend, device, half):
    call = packed_call(device, half, [60, 141], window=128)
    q, k, v = torch.cat([call.q, call.k, call.v], dim=1).split([10, 2, 2], dim=1)
    call.replace(q=q, k=k, v=v).verify(backend)


@pytest.mark.parametrize("window", [128, None])
def test_without_sinks_or_lse_gradient(window, backend, device, half):
    """The first 30 rows see nothing, so their LSE is -inf."""
    call = random_call(device, half, (2, 170), (2, 140), window=window)
    results = call.replace(sinks=None, dlse=None).verify(backend)
    assert results["lse"][..., :30].isneginf().all()
    assert not results["out"][:, :30].any()


@pytest.mark.parametrize("window", [128, None])
def test_extreme_sinks(window, backend, device, half):
    call = random_call(device, half, (2, 100), (2, 90), window=window)
    call.sinks[:3] = torch.tensor([-math.inf, -100, 30])
    results = call.verify(backend)
    assert results["dsinks"][0] == 0


@pytest.mark.parametrize("window", [128, None])
def test_sinks_at_the_ends_of_float32(window, backend, device, half):
    """`finfo.min` is a common way to write "no sink". The first 10 rows see no key."""
    call = random_call(device, half, (2, 100), (2, 90), window=window)
    call.sinks[:2] = torch.tensor([torch.finfo().min, torch.finfo().max])
    assert (call.verify(backend)["lse"][..., :10] == call.sinks[:, None])[:, :2].all()


@pytest.mark.parametrize("num_splits", [1, 2])
def test_the_lowest_sink_on_an_empty_cache(num_splits, cache_backend, device, half):
    call = cache_call(device, half, [0, 40], new=0, num_splits=num_splits)
    call.sinks[0] = torch.finfo().min
    assert call.verify(cache_backend)[1][0, 0] == torch.finfo().min


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_sink_dtypes(dtype, backend, device, half):
    call = random_call(device, half, (2, 70), window=128)
    results = call.replace(sinks=call.sinks.to(dtype)).verify(backend)
    assert results["dsinks"].dtype == dtype


def test_sinks_are_read_on_every_call(backend, device, half):
    call = random_call(device, half, (1, 40), window=128)
    call.verify(backend)
    call.sinks.data.add_(3)  # `data` leaves the version counter alone, as some optimisers do.
    call.verify(backend)


def test_gradient_of_the_lse_alone(backend, device, half):
    call = random_call(device, half, (2, 70), window=128)
    leaves = [x.requires_grad_() for x in call.inputs]
    gradients = torch.autograd.grad(attend(*leaves, window=128, backend=backend)[1], leaves, call.dlse)
    call.replace(dout=torch.zeros_like(call.dout)).check(
        dict(zip(("dq", "dk", "dv", "dsinks"), gradients, strict=True))
    )


@pytest.mark.parametrize("scale", [1e-6, 3.0, 0.0, -0.1])
def test_scales(scale, backend, device, half):
    random_call(device, half, (1, 150), window=128, scale=scale).verify(backend)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("window", [128, None])
def test_scores_far_from_zero(window, sign, backend, device, half):
    """Every score is near 200 or -200, so `exp` overflows or underflows unless the row's largest is taken off."""
    call = random_call(device, half, (1, 150), window=window, scale=1 / 8)
    call.q[..., 0], call.k[..., 0] = 40, 40 * sign
    call.sinks += 200 * sign
    call.verify(backend)


@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_softcap(softcap, backend, device, half):
    mask = padding_mask(150, (0, 150), (31, 140))
    random_call(device, half, (2, 150), dim=64, window=128, scale=0.5, softcap=softcap, key_mask=mask).verify(backend)


@pytest.mark.parametrize("softcap", [0.5, 1000.0])
def test_softcap_in_float32(softcap, backend, device):
    packed_call(device, torch.float32, [70, 33], heads=(4, 2), dim=32, softcap=softcap).verify(backend)


def test_results_are_contiguous_and_typed(backend, device, half):
    call = random_call(device, half, (2, 20), (2, 30), window=128)
    call = call.replace(q=heads_first(call.q), k=heads_first(call.k), v=heads_first(call.v))
    results = call.run(backend)
    expected = oracle.reference(*call.inputs, dout=call.dout, window=128)
    for name, result in results.items():
        dtype = torch.float32 if name in ("lse", "dsinks") else half
        assert (result.shape, result.dtype, result.is_contiguous()) == (expected[name].shape, dtype, True), name


def test_inputs_are_left_alone(backend, device, half):
    call = random_call(device, half, (2, 40), window=128, key_mask=torch.rand(2, 40) < 0.8)
    tensors = dict(enumerate([*call.inputs, call.dout, call.dlse, call.options["key_mask"]]))
    before = {name: x.clone() for name, x in tensors.items()}
    call.run(backend)
    assert_identical(tensors, before)
