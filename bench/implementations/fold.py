"""Gives sinks to a kernel that has none, exactly.

The kernel's `out` and `lse` are corrected in place, unseen by autograd. Its own backward then reads the corrected
tensors, which makes dq, dk and dv those of attention with sinks. One more pass finds the sinks' gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# (q [B, S, Hq, D], k, v, sinks) -> out [B, S, Hq, D]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# (q, k, v) -> out [B, S, Hq, D] and lse [B, Hq, S], both views of what the kernel's backward reads
Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def folded(kernel: Kernel, sinks: bool) -> Attend:
    """The kernel with sinks, or with `sinks=False` the kernel alone."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor) -> Tensor:
        out, lse = kernel(q, k, v)
        if sinks:
            out = _Fold.apply(out, lse.detach(), sink_logits)
        return out if out.shape == q.shape else out.view(q.shape)

    return attend


def fold(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    if out.is_cuda:
        from . import fold_kernels

        return fold_kernels.fold(out, lse, sinks)
    total = torch.logaddexp(lse, sinks[:, None])
    out.data.mul_((lse - total).exp().transpose(1, 2)[..., None])
    lse.data.copy_(total)


def sink_gradient(out: Tensor, dout: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From an `out` and `lse` that include the sinks."""
    if out.is_cuda:
        from . import fold_kernels

        return fold_kernels.sink_gradient(out, dout, lse, sinks)
    delta = torch.linalg.vecdot(out.float(), dout.float()).transpose(1, 2)
    return -((sinks[:, None] - lse).exp() * delta).sum((0, 2))  # type: ignore[no-any-return]


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        fold(out, lse, sinks)
        ctx.save_for_backward(out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, Tensor]:
        out, lse, sinks = ctx.saved_tensors
        return dout, None, sink_gradient(out, dout, lse, sinks)
