"""Adds attention over more keys to a result."""

import torch
from torch import Tensor


def merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """`merge_attention` of two parts, in place. That one would make four temporaries of `out`'s size in every step."""
    weight = (part_lse - lse).sigmoid_().nan_to_num_(0.0)  # NaN where neither has a key or a sink
    out.lerp_(part.to(out.dtype), weight.mT.unsqueeze(-1))
    lse.copy_(torch.logaddexp(lse, part_lse))
