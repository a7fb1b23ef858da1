"""Builds attention calls, runs them on a backend and checks them against the oracle.

A kernel compiles once for each dtype, head dim, group size, path (narrow window, wide window, few query rows) and set
of optional arguments. That takes seconds, so tests share a few such combinations and vary everything else.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch

from granite_swa_kernels import attention, attention_varlen, oracle
from granite_swa_kernels.backends.declaration import BrokenError

INPUTS = ("q", "k", "v", "sinks")
MAY_REFUSE = ("hopper", "cuda", "torch")  # `test_models.py` holds them to what they must accept.


@dataclasses.dataclass
class Call:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None
    dout: torch.Tensor
    dlse: torch.Tensor | None
    options: dict

    @property
    def inputs(self):
        return self.q, self.k, self.v, self.sinks

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def run(self, backend, function=None):
        """Every result, by the oracle's names. `function` stands in for `attend`, such as a compiled version of it."""
        leaves = {n: x.detach().requires_grad_() for n, x in zip(INPUTS, self.inputs, strict=True) if x is not None}
        with skip_if_refused(backend):
            out, lse = (function or attend)(*leaves.values(), backend=backend, **self.options)
            outputs, upstream = ((out,), (self.dout,)) if self.dlse is None else ((out, lse), (self.dout, self.dlse))
            gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        return {"out": out.detach(), "lse": lse.detach()} | {f"d{n}": g for n, g in zip(leaves, gradients, strict=True)}

    def check(self, results, **extra):
        oracle.check(results, *self.inputs, dout=self.dout, dlse=self.dlse, **self.options, **extra)

    def check_repeat(self, results, expected, backend):
        """Two runs agree in every bit, except that `torch`, and `hopper` in a full layer, sum dq in any order."""
        any_order = backend == "torch" or (backend in ("auto", "hopper") and self.options.get("window") is None)
        if any_order and not torch.are_deterministic_algorithms_enabled():
            self.check({"dq": results["dq"]})
            expected = expected | {"dq": results["dq"]}
        assert_identical(results, expected)

    def verify(self, backend, function=None):
        """Runs and checks the call, with NaN in the slots that no query sees and in all fresh memory."""
        unseen = self.unseen_slots()
        self.k[unseen], self.v[unseen] = math.nan, math.nan
        with poisoned_allocations():
            results = self.run(backend, function)
        self.check(results)
        assert not results["dk"][unseen].any()
        assert not results["dv"][unseen].any()
        return results

    def unseen_slots(self):
        q, k = (torch.zeros_like(x[..., :1, :1]) for x in (self.q, self.k))
        return oracle.reference(q, k, k, dout=torch.ones_like(q), **self.options)["dv"][..., 0, 0] == 0


def attend(q, k, v, sinks=None, **options):
    """`attention`, or `attention_varlen` if the options have `cu_seqlens_q`. Returns `(out, lse)`."""
    function = attention_varlen if "cu_seqlens_q" in options else attention
    return function(q, k, v, sinks=sinks, return_lse=True, **options)


def random_call(device, dtype, q_shape, k_shape=None, *, heads=(10, 2), dim=128, v_dim=None, **options):
    """The shapes are `(batch, tokens)`, or `(tokens,)` if packed. Sinks are distinct and weigh as much as many keys."""
    k_shape, v_dim = k_shape or q_shape, v_dim or dim

    def normal(*shape):
        return torch.randn(shape, device=device)

    return Call(
        normal(*q_shape, heads[0], dim).to(dtype),
        normal(*k_shape, heads[1], dim).to(dtype),
        normal(*k_shape, heads[1], v_dim).to(dtype),
        2 + 2 * normal(heads[0]),
        normal(*q_shape, heads[0], v_dim).to(dtype),
        normal(*q_shape[:-1], heads[0], q_shape[-1]).to(torch.promote_types(dtype, torch.float32)),
        {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()},
    )


def packed_call(device, dtype, q_lengths, k_lengths=None, *, before=0, after=0, **options):
    """`before` and `after` are the rows that belong to no sequence."""
    cu_q, cu_k = (torch.tensor([before, *lengths]).cumsum(0).int() for lengths in (q_lengths, k_lengths or q_lengths))
    shapes = (int(cu_q[-1]) + after,), (int(cu_k[-1]) + after,)
    return random_call(device, dtype, *shapes, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options)


def padding_mask(slots, *ranges):
    """One row for each `(start, stop)` of visible slots."""
    index = torch.arange(slots)
    return torch.stack([(start <= index) & (index < stop) for start, stop in ranges])


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def tokens_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def inside_nan(x, start=16):
    """A slice of a larger tensor, such as one part of a fused projection."""
    batch, tokens, heads, dim = x.shape
    larger = x.new_full((batch + 1, 2 * tokens + 3, heads + 2, dim + 32), math.nan)
    return larger[1:, 1:-2:2, 1:-1, start : start + dim].copy_(x)


LAYOUTS = {
    "heads-first": heads_first,
    "tokens-first": tokens_first,
    "slice": inside_nan,
    "misaligned": lambda x: inside_nan(x, start=3),
    "dim-strided": lambda x: x.mT.contiguous().mT,
    "batch-broadcast": lambda x: x[:1].expand_as(x),
    "token-broadcast": lambda x: x[:, :1].expand_as(x),
    "head-broadcast": lambda x: x[:, :, :1].expand_as(x),
}


def assert_every_warp_waits(launch):
    """For a dependent launch in the simulator."""
    warps = math.prod(launch.grid) * math.prod(launch.block) // 32
    assert (launch.dependent, launch.by("opcode")["griddepcontrol.wait"]) == (True, warps), launch.name
    assert "ld.global.nc" not in launch.ptx  # ptxas may move such a load above the wait


def assert_identical(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name


@contextlib.contextmanager
def poisoned_allocations():
    """Results and scratch buffers come from `new_empty`. An element that nothing writes then shows as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


@contextlib.contextmanager
def skip_if_refused(backend):
    try:
        yield
    except RuntimeError as error:
        if backend not in MAY_REFUSE or "cannot run this call" not in str(error) or isinstance(error, BrokenError):
            raise
        pytest.skip(str(error))
