"""Gives sinks to a peer that has none, with the two passes of the package's `torch` backend.

The kernel's `out` and `lse` are corrected in place, unseen by autograd. Its own backward then reads the corrected
tensors, which makes dq, dk and dv those of attention with sinks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from granite_swa_kernels.backends.plans import Plans
from granite_swa_kernels.backends.recording import contiguous
from granite_swa_kernels.backends.torch import launch

# (q [B, S, Hq, D], k, v, sinks) -> out [B, S, Hq, D]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# (q, k, v) -> out [B, S, Hq, D] and lse [B, Hq, S], both views of what the kernel's backward reads
Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class _Results(NamedTuple):
    q: Tensor  # `out`, under the name by which plans find the device
    lse: Tensor
    sinks: Tensor
    dout: Tensor | None = None


def folded(kernel: Kernel, sinks: bool) -> Attend:
    """The kernel with sinks, or with `sinks=False` the kernel alone."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor) -> Tensor:
        out, lse = kernel(q, k, v)
        if sinks:
            out = _Fold.apply(out, lse.detach(), sink_logits)
        return out if out.shape == q.shape else out.view(q.shape)

    return attend


def _fold(a: _Results) -> tuple[()]:
    lse = contiguous(a.lse)
    launch.fold_sinks(a.q, lse, a.sinks)
    if lse is not a.lse:
        a.lse.copy_(lse)
    return ()


def _sink_gradient(a: Any) -> Any:
    dsinks = a.sinks.new_empty(a.sinks.shape)
    launch.sink_gradient(a.q, contiguous(a.lse), a.dout, a.sinks, dsinks)
    return dsinks


_FOLD, _SINK_GRADIENT = Plans(_fold), Plans(_sink_gradient)


def sink_gradient(out: Tensor, dout: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From an `out` and `lse` that include the sinks."""
    dsinks: Tensor = _SINK_GRADIENT.run(_Results(out, lse, sinks, dout))
    return dsinks


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        _FOLD.run(_Results(out.data, lse.data, sinks))
        ctx.save_for_backward(out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, Tensor]:
        out, lse, sinks = ctx.saved_tensors
        return dout, None, sink_gradient(out, dout, lse, sinks)
