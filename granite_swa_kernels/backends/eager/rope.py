"""RoPE in PyTorch ops."""

import torch
from torch import Tensor


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sign: float, q_out: Tensor, k_out: Tensor) -> None:
    """Wide tables make the products wide, so each result is rounded once."""
    wide = torch.promote_types(q.dtype, torch.float32)
    cos, sin = cos.unsqueeze(2).to(wide), sin.unsqueeze(2).to(wide)
    for source, target in ((q, q_out), (k, k_out)):
        (x, y), (first, second) = source.chunk(2, -1), target.chunk(2, -1)
        torch.addcmul(x * cos, y, sin, value=-sign, out=first)
        torch.addcmul(y * cos, x, sin, value=sign, out=second)
