"""The useful floating-point work of a problem: the products of each query with the keys in its window."""

from typing import cast

import torch
from torch import Tensor

from ..backends.problem import CacheProblem, Problem


def forward_flops(problem: Problem) -> int:
    """The scores and their product with v."""
    return 2 * _scores(problem) * (problem.q.shape[-1] + problem.v.shape[-1])


def backward_flops(problem: Problem) -> int:
    """The scores again, dq and dk, then the gradient of the weights and dv."""
    return 2 * _scores(problem) * (3 * problem.q.shape[-1] + 2 * problem.v.shape[-1])


def cache_flops(problem: CacheProblem) -> int:
    """While tracing, the cache is taken to be full, and packed input to be one sequence."""
    (tokens, heads, dim), cu, known = problem.q.shape[-3:], problem.cu_seqlens_q, _has_values(problem.q)
    if cu is None:
        queries = [tokens] * problem.batch
    else:
        queries = cu.clamp(0, tokens).diff().clamp(min=0).tolist() if known else [tokens]
    lengths, pairs = problem.read_lengths() if known else [problem.capacity] * len(queries), 0
    for rows, length in zip(queries, lengths, strict=True):
        end = length + (rows if problem.packed and problem.k is not None else problem.new_tokens)
        pairs += _pairs(problem, rows, end, end - rows)
    return 2 * heads * (dim + problem.v_cache.shape[-1]) * pairs


def _scores(problem: Problem) -> int:
    """Keys hidden by `key_mask` count. While tracing, offsets are the default and packed input is one sequence."""
    tokens, heads, slots = problem.q.shape[-3], problem.q.shape[-2], problem.k.shape[-3]
    batch = 1 if problem.packed else problem.q.shape[0]
    cu_q, cu_k, offsets = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.q_offsets
    if cu_q is not None and cu_k is not None and _has_values(cu_q):
        lengths = zip(cu_q.clamp(0, tokens).diff().tolist(), cu_k.clamp(0, slots).diff().tolist(), strict=True)
        return heads * sum(_pairs(problem, rows, keys, keys - rows) for rows, keys in lengths)
    if offsets is not None and _has_values(offsets):
        return heads * sum(_pairs(problem, tokens, slots, offset) for offset in offsets.expand(batch).tolist())
    return heads * batch * _pairs(problem, tokens, slots, problem.q_offset)


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _pairs(problem: Problem | CacheProblem, rows: int, keys: int, offset: int) -> int:
    def on_or_below(diagonal: int) -> int:
        """The pairs with `key - row <= diagonal`: a triangle, less its parts outside the rectangle."""
        corner = diagonal + rows
        return _triangle(corner) - _triangle(corner - rows) - _triangle(corner - keys) + _triangle(diagonal - keys)

    return on_or_below(offset + problem.right) - on_or_below(offset - problem.left - 1)


def _triangle(side: int) -> int:
    side = cast(int, torch.sym_max(side, 0))
    return side * (side + 1) // 2
