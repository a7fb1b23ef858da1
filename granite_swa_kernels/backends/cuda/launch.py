"""Turns a problem into launches of this backend's kernels."""

import functools

import torch
from torch import Tensor

from ... import _C
from ..common import decoding
from ..common.arguments import View, view
from ..problem import CacheProblem

# As `Type` in params.h.
_TYPES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
    )
}
_ABSENT = 0, 0, 0, 0


@functools.cache
def unavailable(capability: int) -> str | None:
    """The driver may be older than the nvcc that built the extension, or the GPU not among its targets."""
    error = _C.check_device()
    return error and f"its kernels do not load on this sm_{capability} GPU: {error}"


def cache_refusal(problem: CacheProblem) -> str | None:
    dim, v_dim = problem.q.shape[3], problem.v_cache.shape[3]
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, and q is {problem.q.dtype}"
    if max(dim, v_dim) > _C.MAX_DIM:
        return f"it takes head dims up to {_C.MAX_DIM}, and these are {dim} and {v_dim}"
    if problem.quantised and (dim | v_dim) % 16:
        return f"with FP8 it takes head dims that are multiples of 16, and these are {dim} and {v_dim}"
    return None


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    q, lengths, key_mask = problem.q, problem.lengths, problem.key_mask
    batch, tokens, heads, dim = q.shape
    pages, page_size, kv_heads, v_dim = problem.v_cache.shape
    group = heads // kv_heads
    rows = min(max(16, 1 << (tokens * group - 1).bit_length()), _C.MAX_ROWS)
    plan = decoding.plan(problem, rows, lse)
    inputs = [None if x is None else view(x) for x in (q, problem.k, problem.v)]  # any copies live until the launch
    stored, length = (None, lengths) if isinstance(lengths, int) else (lengths, 0)
    small = stored, problem.sinks, problem.block_table, key_mask, problem.k_scale, problem.v_scale
    device = q.get_device()
    with decoding.cache_views(problem) as caches:
        _C.decode(
            _TYPES[q.dtype],
            problem.quantised,
            *map(_heads, (inputs[0], *caches, *inputs[1:])),
            *(out.data_ptr(), lse.data_ptr(), plan.partials.data_ptr()),
            *map(_numbers, small),
            *(length, batch, tokens, kv_heads, group, page_size, problem.capacity),
            *(problem.new_tokens, dim, v_dim, pages, problem.limit),
            0 if key_mask is None else min(key_mask.shape[1], 2**31 - 1),
            *(problem.left, problem.right, problem.scale, problem.softcap or 0.0),
            *(rows, plan.tiles, plan.splits, plan.append),
            *((device, torch._C._cuda_getCurrentRawStream(device)) if q.is_cuda else (0, 0)),
        )


def _heads(x: View | None) -> tuple[int, ...]:
    return _ABSENT if x is None else (x.data.data_ptr(), x.batch, x.token, x.head)


def _numbers(x: Tensor | None) -> tuple[int, ...]:
    """As a matrix. Fewer dimensions broadcast, and so does a single element."""
    if x is None:
        return _ABSENT
    row, column = (0, 0, *x.stride())[-2:] if x.numel() > 1 else (0, 0)
    return x.data_ptr(), row, column, _TYPES[x.dtype]
