"""Turns a problem into launches of this backend's kernels. Prefill chunks go to Triton's forward kernel."""

from functools import partial

import torch
from torch import Tensor

from .. import device
from ..common import decoding
from ..common.arguments import View, matrix_strides, power_of_two, view
from ..common.decoding import Decoder, Division, Tensors
from ..problem import CacheProblem
from ..recording import each_call, step
from ..triton.cache_launch import prefiller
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
    decoding.run(problem, out, lse, decoder(problem), prefiller(problem))


def decoder(problem: CacheProblem) -> Decoder:
    """Up to 64 rows, a block has four warps and shares them out by each piece's own rows."""
    rows = 64 if problem.packed else power_of_two(problem.q.shape[1] * problem.group, 16, extension().MAX_ROWS)
    return Decoder(rows, partial(_decode, rows))


def _decode(rows: int, problem: CacheProblem, tensors: Tensors, division: Division) -> None:
    q, key_mask = problem.q, problem.key_mask
    (tokens, _, dim), (pages, page_size, heads, v_dim) = q.shape[-3:], problem.v_cache.shape
    new = [None if x is None else view(x) for x in (problem.k, problem.v)]
    small = problem.lengths, problem.cu_seqlens_q, problem.sinks, problem.block_table, key_mask
    stream = (q.get_device(), each_call(torch._C._cuda_getCurrentRawStream, q.get_device())) if q.is_cuda else (0, 0)
    step(
        extension().decode,
        _TYPES[q.dtype],
        problem.quantised,
        *map(_heads, (*tensors[:4], *new)),
        tensors.lse.data_ptr(),
        *map(_matrix, (*small, problem.k_scale, problem.v_scale)),
        *(problem.length, problem.batch, tokens, heads, problem.group, page_size, problem.capacity),
        *(problem.new_tokens, dim, v_dim, pages, problem.limit),
        0 if key_mask is None else min(key_mask.shape[1], 2**31 - 1),
        *(problem.left, problem.right, problem.scale, problem.softcap or 0.0),
        *(0 if x is None else x.data_ptr() for x in (division.pieces, division.partials, division.maxima)),
        *(rows, division.tiles, division.splits, int(division.append), division.append_tiles),
        device.dependent_launch(),
        *stream,
    )


def _heads(x: View | None) -> tuple[int, ...]:
    return _ABSENT if x is None else (x.data.data_ptr(), x.batch, x.token, x.head)


def _matrix(x: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if x is None else (x.data_ptr(), *matrix_strides(x), _TYPES[x.dtype])
