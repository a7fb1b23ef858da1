"""The Triton backend: every option, on sm_80 and newer."""

import torch

from ..declaration import FROM_SM_80, Backend, Pass
from ..problem import UNBOUNDED, AnyProblem, ProjectionProblem, RopeProblem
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
    if isinstance(problem, ProjectionProblem):
        weights = problem.weight, problem.gate, problem.k_weight, problem.v_weight
        if problem.x.element_size() != 2 or not all(x is None or x.is_contiguous() for x in weights):
            return "it projects by contiguous 16-bit weights only"
    return None


BACKEND = Backend(
    "triton",
    passes=("forward", "backward", "kvcache", "rope", "project"),
    architectures=FROM_SM_80,
    refusal=_refusal,
    tuned_for=lambda kind: True,
    kernels=KERNELS,
    batch_invariant=True,
)
