"""Turns a problem into launches of this backend's kernels."""

import torch
from torch import Tensor

from ..common import decoding
from ..common.arguments import View, matrix_strides, power_of_two, view
from ..problem import CacheProblem
from ..recording import each_call, step
from . import extension

# As `Type` in params.h.
_TYPES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
    )
}
_ABSENT = 0, 0, 0, 0


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    module, q, key_mask = extension(), problem.q, problem.key_mask
    batch, tokens, heads, dim = q.shape
    pages, page_size, kv_heads, v_dim = problem.v_cache.shape
    group = heads // kv_heads
    rows = power_of_two(tokens * group, 16, module.MAX_ROWS)
    division = decoding.divide(problem, rows, lse)
    inputs = [None if x is None else view(x) for x in (q, problem.k, problem.v)]
    small = problem.lengths, problem.sinks, problem.block_table, key_mask, problem.k_scale, problem.v_scale
    stream = (q.get_device(), each_call(torch._C._cuda_getCurrentRawStream, q.get_device())) if q.is_cuda else (0, 0)
    with decoding.cache_views(problem) as caches:
        step(
            module.decode,
            _TYPES[q.dtype],
            problem.quantised,
            *map(_heads, (inputs[0], *caches, *inputs[1:])),
            *(out.data_ptr(), lse.data_ptr(), division.partials.data_ptr()),
            *map(_numbers, small),
            *(problem.length, batch, tokens, kv_heads, group, page_size, problem.capacity),
            *(problem.new_tokens, dim, v_dim, pages, problem.limit),
            0 if key_mask is None else min(key_mask.shape[1], 2**31 - 1),
            *(problem.left, problem.right, problem.scale, problem.softcap or 0.0),
            *(rows, division.tiles, division.splits, int(division.append)),
            *stream,
        )


def _heads(x: View | None) -> tuple[int, ...]:
    return _ABSENT if x is None else (x.data.data_ptr(), x.batch, x.token, x.head)


def _numbers(x: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if x is None else (x.data_ptr(), *matrix_strides(x), _TYPES[x.dtype])
