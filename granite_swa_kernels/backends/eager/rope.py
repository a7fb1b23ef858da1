"""RoPE in PyTorch ops."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..problem import RopeProblem

CPU_BLOCK = 2**18  # elements at a time, so that the wide copies stay in the cache


def rotate(problem: RopeProblem, q_out: Tensor, k_out: Tensor) -> None:
    """The products are wide, so each result is rounded once."""
    q, k, cos, sin, sign = problem
    wide = torch.promote_types(q.dtype, torch.float32)
    cos, sin = cos.unsqueeze(2).to(wide), sin.unsqueeze(2).to(wide)
    for source, target in ((q, q_out), (k, k_out)):
        for x, out, c, s in _blocks(source, target, cos, sin):
            (first, second), (new_first, new_second) = x.to(wide).chunk(2, -1), out.chunk(2, -1)
            torch.addcmul(first * c, second, s, value=-sign, out=new_first)
            torch.addcmul(second * c, first, s, value=sign, out=new_second)


def _blocks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The tensors cut alike along their tokens."""
    count = -(-tensors[0].numel() // CPU_BLOCK) if tensors[0].is_cpu else 1
    return zip(*(x.chunk(count, 1) for x in tensors), strict=True) if count > 1 else [tensors]
