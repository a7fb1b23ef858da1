"""The eager passes read tensors' contents, so each is one step of a plan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..problem import CacheProblem, Gradients, Problem, empty_results
from ..recording import step
from . import cache, passes, projection
from .rope import rotate


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    _attend(passes.forward, problem, out, lse)


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    if problem.batch_invariant:  # The weights need an LSE of the scores as this pass rounds them.
        out, lse = empty_results(problem.q, problem.v)
        step(passes.forward, problem, out, lse)
    step(passes.backward, problem, out, lse, dout, dlse, grads)


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    _attend(cache.kvcache, problem, out, lse)


def _attend(function: Callable[..., None], problem: Problem | CacheProblem, out: Tensor, lse: Tensor) -> None:
    """The passes compute in the LSE's dtype. In float64 the order of their sums is lost in the one rounding after."""
    wide = lse.new_empty(lse.shape, dtype=torch.float64) if problem.batch_invariant else lse
    step(function, problem, out, wide)
    if wide is not lse:
        lse.copy_(wide)


def rope(*arguments: Any) -> None:
    step(rotate, *arguments)


def project(*arguments: Any) -> None:
    step(projection.project, *arguments)
