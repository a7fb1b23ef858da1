"""Folds sinks into the results of a kernel that has none, in PyTorch ops."""

import math

import torch
from torch import Tensor


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """In place. FlashAttention marks a row with no key by an LSE of +inf."""
    lse.nan_to_num_(math.nan, -math.inf, -math.inf)
    if sinks is not None:
        sinks = sinks.to(lse.dtype)[:, None]
        share = (lse - sinks).sigmoid_().masked_fill_(lse.isneginf(), 0)  # NaN with neither a key nor a sink
        out.mul_(share.mT.unsqueeze(-1))
        torch.logaddexp(lse, sinks, out=lse)


def sink_gradient(out: Tensor, lse: Tensor, dout: Tensor, sinks: Tensor, dsinks: Tensor) -> None:
    """From an `out` and an LSE that include the sinks. Packed rows in no sequence may hold NaN in `dout`."""
    delta = (out.to(lse.dtype) * dout).masked_fill_(out == 0, 0).sum(-1).mT
    weights = (sinks.to(lse.dtype)[:, None] - lse).exp_().masked_fill_(lse.isneginf(), 0)
    dsinks.copy_(weights.mul_(delta).movedim(-2, 0).flatten(1).sum(1).neg_())
