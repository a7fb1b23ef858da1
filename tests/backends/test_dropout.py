"""Dropout. Backends draw different masks, so each test first recovers the mask that its backend drew."""

import math

import pytest
import torch

from tests.support import assert_identical, attend, packed_call, padding_mask, random_call, skip_if_refused

DIM = 64


def recover_mask(call, backend, seed):
    """`[..., Hq, Sq, Sk]`, true where a key is seen and kept. With one-hot values, `out` is the row of weights."""
    slots = call.k.shape[-3]
    identity = torch.eye(slots, math.ceil(slots / DIM) * DIM, dtype=call.v.dtype, device=call.v.device)
    weights = []
    for columns in identity.split(DIM, dim=1):
        torch.manual_seed(seed)
        v = columns[:, None].expand_as(call.v).contiguous()
        with skip_if_refused(backend):
            weights.append(attend(torch.zeros_like(call.q), call.k, v, call.sinks, backend=backend, **call.options)[0])
    return torch.cat(weights, dim=-1)[..., :slots].transpose(-3, -2) != 0


@pytest.mark.parametrize("layout", ["window", "full", "packed"])
def test_forward_and_backward_use_one_mask(layout, backend, device, half):
    if layout == "packed":
        call = packed_call(device, half, [70, 3, 50], dim=DIM, window=128, dropout_p=0.4)
    elif layout == "window":
        mask = padding_mask(180, (0, 180), (21, 170))
        call = random_call(device, half, (2, 90), (2, 180), dim=DIM, window=128, key_mask=mask, dropout_p=0.1)
    else:
        call = random_call(device, half, (2, 110), dim=DIM, dropout_p=0.6)
    keep = recover_mask(call, backend, seed=1)
    torch.manual_seed(1)
    call.check(call.run(backend), keep=keep)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rate_and_independence(rate, backend, device, half):
    call = random_call(device, half, (2, 128), dim=DIM, causal=False, dropout_p=rate)
    first, second = (recover_mask(call, backend, seed).double() for seed in (1, 2))
    # Each mean below is of independent terms with mean 0 and variance 1. Five standard errors is one chance in 10^6.
    first, second = ((mask - (1 - rate)) / math.sqrt(rate * (1 - rate)) for mask in (first, second))
    terms = {"rate": first, "next seed": first * second, "transpose": (first * first.mT)[..., 64:, :64]}
    for axis, shifts in enumerate([(1,), (1, 5), (1, 2, 32, 64), (1, 2, 32, 64)]):
        for shift in shifts:
            count = first.shape[axis] - shift
            terms[f"axis {axis} by {shift}"] = first.narrow(axis, 0, count) * first.narrow(axis, shift, count)
    for name, values in terms.items():
        assert abs(values.mean()) < 5 / math.sqrt(values.numel()), name


def test_the_seed_decides_the_mask(backend, device, half):
    call = random_call(device, half, (1, 40), dim=DIM, dropout_p=0.5)
    torch.manual_seed(1)
    first, second = call.run(backend), call.run(backend)
    torch.manual_seed(1)
    assert_identical(call.run(backend), first)
    assert not torch.equal(first["out"], second["out"])
    assert torch.equal(first["lse"], second["lse"])


def test_no_dropout_draws_no_random_numbers():
    call = random_call("cpu", torch.float32, (1, 4), dim=8)
    state = torch.get_rng_state()
    call.run("auto")
    assert torch.equal(torch.get_rng_state(), state)
