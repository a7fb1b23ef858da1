"""A problem's scale, softcap, dropout and precision, as the kernels take them."""

import torch
from torch import Tensor

from ..problem import MIN_SCALE, CacheProblem, Problem
from ..recording import setting
from .tiles import Scoring


def scoring(problem: Problem | CacheProblem) -> Scoring:
    dropout = (problem.dropout_p or None, problem.seed) if isinstance(problem, Problem) else (None, None)
    if problem.softcap is not None:
        return Scoring(problem.softcap, problem.scale / problem.softcap, True, *dropout)
    if problem.scale < MIN_SCALE:
        return Scoring(1.0, problem.scale, None, *dropout)
    return Scoring(problem.scale, None, None, *dropout)


def precision(q: Tensor) -> str:
    exact = q.dtype == torch.float32 and setting(getattr, torch.backends.cuda.matmul, "fp32_precision") != "tf32"
    return "ieee" if exact else "tf32"
