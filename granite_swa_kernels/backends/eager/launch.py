"""The eager backend's passes."""

from ..problem import CacheProblem, Problem
from .cache import kvcache
from .passes import backward, forward

__all__ = ["backward", "cache_refusal", "forward", "kvcache", "refusal"]


def refusal(problem: Problem) -> str | None:
    return None


def cache_refusal(problem: CacheProblem) -> str | None:
    return None
