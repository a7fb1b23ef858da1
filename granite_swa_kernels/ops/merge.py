"""Combines partial attention results. It is plain PyTorch, so autograd differentiates it and Inductor fuses it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_parts
from .op import library


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    check_parts(outs, lses, sinks)
    sink = [] if sinks is None else [sinks.to(lses[0].dtype)[:, None].expand_as(lses[0])]
    logits = torch.stack([*lses, *sink])
    absent = logits.isneginf()
    # A row with no key and no sink is merged as zeros and put right afterwards, which keeps its gradients finite.
    empty = absent.all(0)
    logits = logits.masked_fill(empty, 0)
    weights, absent = logits.softmax(0).mT.unsqueeze(-1), absent.mT.unsqueeze(-1)
    out = weights[0] * outs[0].masked_fill(absent[0], 0)
    for part in range(1, len(outs)):
        out = out.addcmul(weights[part], outs[part].masked_fill(absent[part], 0))
    return out.to(outs[0].dtype).contiguous(), logits.logsumexp(0).masked_fill(empty, -math.inf)


library.define(
    "merge_attention(Tensor[] outs, Tensor[] lses, Tensor? sinks) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
merge_attention = torch.ops.granite_swa.merge_attention.default
for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):  # `vmap` looks only for the second
    library.impl(merge_attention, merge, key)
