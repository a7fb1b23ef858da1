"""A token's projection in PyTorch ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..problem import ProjectionProblem, RopeProblem
from .rope import rotate

BLOCK = 2**22  # weights that are widened at a time


def project(problem: ProjectionProblem, out: Tensor) -> None:
    """Everything is wide, so each result is rounded once."""
    x = problem.x.to(torch.promote_types(problem.x.dtype, torch.float32))
    if problem.norm is not None:
        x = F.rms_norm(x, x.shape, problem.norm.to(x.dtype), problem.eps)

    def times(weight: Tensor) -> Tensor:
        return torch.cat([rows.to(x.dtype) @ x for rows in weight.split(BLOCK // len(x) + 1)]) * problem.gain

    parts = [times(weight) for weight in (problem.weight, problem.k_weight, problem.v_weight) if weight is not None]
    if problem.cos is not None and problem.sin is not None:
        q, k = (part.view(1, 1, -1, 2 * len(problem.cos)) for part in parts[:2])
        rotate(RopeProblem(q.clone(), k.clone(), problem.cos[None, None], problem.sin[None, None], 1.0), q, k)
    result = torch.cat(parts)
    if problem.gate is not None:
        result *= F.silu(times(problem.gate))
    out.copy_(result if problem.residual is None else result + problem.residual)
