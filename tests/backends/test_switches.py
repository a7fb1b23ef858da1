"""What keeps `auto` off a backend: `GRANITE_SWA_DISABLE`, and a promise that the backend does not make."""

import dataclasses

import pytest
import torch

from granite_swa_kernels import attention, attention_varlen, attention_with_kvcache
from granite_swa_kernels.backends import registry

X, CU = torch.ones(1, 3, 2, 8, dtype=torch.bfloat16), torch.tensor([0, 3])
CALLS = {
    "dense": lambda x=X, **options: attention(x, x, x, **options),
    "packed": lambda x=X, **options: attention_varlen(x[0], x[0], x[0], CU, CU, **options),
    "cache": lambda x=X, **options: attention_with_kvcache(x, x, x, 3, **options),
}


def test_an_unknown_word_is_an_error(monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_DISABLE", "hopper, hoper,")
    with pytest.raises(ValueError, match=r"GRANITE_SWA_DISABLE holds 'hoper'.* hopper, .*dependent_launch"):
        CALLS["dense"]()


def test_a_disabled_backend_runs_only_by_name(monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_DISABLE", "eager")
    with pytest.raises(RuntimeError, match=r"no kernel takes this call.*GRANITE_SWA_DISABLE names it"):
        CALLS["dense"]()
    assert torch.equal(CALLS["dense"](backend="eager"), X)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_only_a_backend_that_says_so_runs_a_batch_invariant_call(call, monkeypatch):
    eager = registry.DECLARED["eager"]
    monkeypatch.setitem(registry.DECLARED, "eager", dataclasses.replace(eager, batch_invariant=False))
    for backend in ("auto", "eager"):
        expected = call(backend=backend)  # its plan must not serve the next call
        with pytest.raises(RuntimeError, match="backend='eager' cannot run this call: it is not batch-invariant"):
            call(backend=backend, batch_invariant=True)
    monkeypatch.setitem(registry.DECLARED, "eager", dataclasses.replace(eager, batch_invariant=True))
    assert torch.equal(call(batch_invariant=True), expected)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("dense", {"dropout_p": 0.1}, "cannot hold with dropout_p=0.1"),
        ("cache", {"num_splits": 2}, "cannot hold with num_splits=2"),
        ("packed", {"x": X.float()}, "needs bfloat16 or float16, and q is torch.float32"),
        ("cache", {"batch_invariant": 1}, "must be True or False"),
    ],
)
def test_what_cannot_be_batch_invariant_is_refused(call, options, message):
    with pytest.raises((TypeError, ValueError), match=f"batch_invariant.* {message}"):
        CALLS[call](**{"batch_invariant": True} | options)
