"""`torch.ops.granite_swa.rope`: its schema, choice of backend, fake tensors and autograd."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..backends import device, registry
from ..backends.problem import UNBOUNDED
from .attention import below_autograd
from .checks import check_rope

BACKENDS = ("eager", "triton")

_library = torch.library.Library("granite_swa", "FRAGMENT")
_library.define(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin, bool inverse, str backend) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
rope = torch.ops.granite_swa.rope.default


def choose(q: Tensor, k: Tensor, requested: str) -> str:
    """As for attention, a named backend is returned or refused, never replaced."""
    if requested == "auto":
        return "triton" if q.is_cuda and not _triton_refusal(q, k) else "eager"
    registry.check_name(requested, BACKENDS)
    if requested == "triton" and (reason := _triton_refusal(q, k)):
        raise RuntimeError(f"backend={requested!r} cannot run this call: {reason}")
    return requested


def _triton_refusal(q: Tensor, k: Tensor) -> str | None:
    batch, length, heads, dim = q.shape
    if q.dtype == torch.float64:
        return "it has no float64 kernels"
    if dim % 16:
        return f"its head dim must be a multiple of 16, got {dim}"
    if batch * length * (heads + k.shape[2]) > UNBOUNDED:
        return f"it takes at most {UNBOUNDED} rows of q and k"
    return registry.unavailable("triton") or device.current().refusal(q)


@functools.cache
def _load(name: str) -> Any:
    return importlib.import_module(f"..backends.{name}.rope", __package__)


def _empty_results(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    check_rope(q, k, cos, sin)
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool, backend: str) -> tuple[Tensor, Tensor]:
    results = _empty_results(q, k, cos, sin)
    with torch.cuda.device_of(q):
        _load(choose(q, k, backend)).rotate(q, k, cos, sin, -1.0 if inverse else 1.0, *results)
    return results


class _Rope(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so neither q nor k is saved."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool, backend: str) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.options = not inverse, backend
        return below_autograd(rope, q, k, cos, sin, inverse, backend)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return *rope(dq, dk, *ctx.saved_tensors, *ctx.options), None, None, None, None


def _autograd(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> Any:
    if any(unpack_dual(x).tangent is not None for x in (q, k, cos, sin)):
        raise NotImplementedError("granite_swa rope has no derivative in forward mode")
    if torch.is_grad_enabled():
        if cos.requires_grad or sin.requires_grad:
            raise NotImplementedError("granite_swa rope has no gradient for cos and sin, and these require one")
        if q.requires_grad or k.requires_grad:
            return _Rope.apply(q, k, cos, sin, *options)
    return below_autograd(rope, q, k, cos, sin, *options)


_library.impl(rope, _rotate, "CompositeExplicitAutograd")
_library.impl(rope, _autograd, "Autograd")
torch.library.register_fake(rope, _empty_results, lib=_library)
