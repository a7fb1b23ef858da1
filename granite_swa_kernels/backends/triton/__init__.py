"""The Triton backend: every option, on sm_80 and newer."""

import torch

from ..declaration import FROM_SM_80, Backend, Pass
from ..problem import UNBOUNDED, AnyProblem, RopeProblem
from .options import KERNELS


def _refusal(problem: AnyProblem, which: Pass) -> str | None:
    if problem.q.dtype == torch.float64:
        return "it has no float64 kernels"
    if isinstance(problem, RopeProblem):
        batch, length, heads, dim = problem.q.shape
        if dim % 16:
            return f"its head dim must be a multiple of 16, got {dim}"
        if batch * length * (heads + problem.k.shape[2]) > UNBOUNDED:
            return f"it takes at most {UNBOUNDED} rows of q and k"
    return None


BACKEND = Backend(
    "triton",
    passes=("forward", "backward", "kvcache", "rope"),
    architectures=FROM_SM_80,
    refusal=_refusal,
    tuned_for=lambda kind: True,
    kernels=KERNELS,
)
