"""The oracle agrees with the models' own formula, and its criterion catches small faults."""

import math

import pytest
import torch

from granite_swa_kernels import oracle
from tests.backends.draws import Case
from tests.support import packed_call, random_call

RESULTS = ("out", "lse", "dq", "dk", "dv", "dsinks")


def rounded_reference(call, **changes):
    """The best that a backend could return."""
    exact = oracle.reference(*call.inputs, dout=call.dout, dlse=call.dlse, **call.options | changes)
    return {name: exact[name].to(torch.float32 if name in ("lse", "dsinks") else call.q.dtype) for name in RESULTS}


def failures(call, results):
    errors = oracle.errors(results, *call.inputs, dout=call.dout, dlse=call.dlse, **call.options)
    return {name for name, error in errors.items() if not error.passed}


def test_it_equals_a_softmax_gated_by_the_sink():
    call = random_call("cpu", torch.float64, (2, 9), (2, 14), heads=(6, 2), dim=8, window=4, scale=0.3)
    q, k, v, sinks = leaves = [x.double().requires_grad_() for x in call.inputs]
    rows = []
    for row in range(9):
        keys, values = (x[:, row + 2 : row + 6].repeat_interleave(3, dim=2) for x in (k, v))
        scores = 0.3 * (q[:, row, None] * keys).sum(-1)  # [batch, key, head]
        gate = torch.sigmoid(scores.logsumexp(1) - sinks)
        rows.append((scores.softmax(1)[..., None] * values).sum(1) * gate[..., None])
    out = torch.stack(rows, dim=1)
    exact = oracle.reference(q, k, v, sinks, dout=call.dout, **call.options)
    expected = [out, *torch.autograd.grad(out, leaves, call.dout)]
    torch.testing.assert_close([exact[name] for name in RESULTS if name != "lse"], expected, atol=1e-13, rtol=0)


def test_packed_sequences_are_separate_calls():
    call = packed_call("cpu", torch.float64, [3, 6], [8, 4], before=1, after=2, dim=8, window=3)
    expected = torch.zeros_like(call.q)
    for rows, keys in ((slice(1, 4), slice(1, 9)), (slice(4, 10), slice(9, 13))):
        alone = oracle.reference(call.q[None, rows], call.k[None, keys], call.v[None, keys], call.sinks, window=3)
        expected[rows] = alone["out"][0]
    torch.testing.assert_close(oracle.reference(*call.inputs, **call.options)["out"], expected)


def test_working_in_pieces_changes_nothing(monkeypatch):
    call = random_call("cpu", torch.float64, (2, 30), dim=8, window=7)
    whole = rounded_reference(call)
    monkeypatch.setattr(oracle, "_SCORES_AT_ONCE", 1200)
    torch.testing.assert_close(rounded_reference(call), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("fault", [{"window": 129}, {"window": 127}, {"q_offset": 199}, {"scale": 1.03 / 8}], ids=str)
def test_a_slightly_different_problem_fails(fault, dtype):
    call = random_call("cpu", dtype, (1, 100), (1, 300), dim=64, window=128)
    assert failures(call, rounded_reference(call)) == set()
    assert failures(call, rounded_reference(call, **fault)) >= {"out", "lse", "dq", "dk", "dv"}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("fault", ["nan", "inf", "one element", "every element"])
def test_a_damaged_result_fails(fault, name):
    call = random_call("cpu", torch.bfloat16, (2, 100), dim=64, window=32)
    results = rounded_reference(call)
    result = results[name].view(-1)
    if fault == "every element":
        result *= 1.03
    else:
        result[7] += {"nan": math.nan, "inf": -math.inf, "one element": 0.05 * result.abs().max()}[fault]
    assert failures(call, results) == {name}
    with pytest.raises(AssertionError, match=f"^{name}: largest error"):
        call.check(results)


def test_the_fallback_rounds_its_lse_once():
    """Scores and sinks near 90, from an element that all keys share. That column of dq magnifies the LSE's error."""
    torch.manual_seed(901)
    call = Case(901, "eager", torch.device("cpu"), torch.bfloat16).call()
    assert (call.k[..., 0] == 32).all()
    call.verify("eager")


def test_a_large_result_is_allowed_nothing_for_luck():
    call = random_call("cpu", torch.bfloat16, (1, 300), window=128)
    out = oracle.reference(*call.inputs, window=128)["out"].bfloat16()
    right = oracle.errors({"out": out}, *call.inputs, window=128)["out"]
    out.view(-1)[out.abs().argmin()] = 1.02 * right.largest_allowed
    wrong = oracle.errors({"out": out}, *call.inputs, window=128)["out"]
    assert (out.numel(), right.passed, wrong.passed) == (384_000, True, False)
    assert (wrong.largest_allowed, wrong.rms_allowed) == (right.largest_allowed, right.rms_allowed)


def test_float32_computed_with_ten_bits_fails():
    call = random_call("cpu", torch.float32, (1, 100), dim=64)
    assert failures(call, rounded_reference(call.replace(k=call.k.half().float()))) == set(RESULTS)


def test_only_the_chosen_rows_are_compared():
    call = random_call("cpu", torch.float32, (2, 50), dim=8)
    results = {name: x for name, x in rounded_reference(call).items() if name in ("out", "lse", "dq")}
    results["out"][:, 39] = math.nan
    call.check(results, rows=slice(40, None))
    with pytest.raises(AssertionError, match="out"):
        call.check(results, rows=slice(39, 41))
    with pytest.raises(ValueError, match="dk depends on every query row"):
        call.check(rounded_reference(call), rows=slice(40, None))
