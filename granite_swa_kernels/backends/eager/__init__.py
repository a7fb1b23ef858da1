"""Attention in PyTorch ops, block by block, in memory linear in length. It runs everything, on any device.

It reads `cu_seqlens`, a tensor `q_offset` and the dropout seed on the host, so on a GPU those wait for the device.
"""

from ..problem import Problem
from .passes import backward, forward

__all__ = ["backward", "forward", "refusal"]


def refusal(problem: Problem) -> str | None:
    return None
