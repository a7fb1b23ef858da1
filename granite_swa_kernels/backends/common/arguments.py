"""Turns a `Problem` into kernel arguments."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from ..recording import contiguous
from .launching import launch
from .reductions import mask_spans, sink_gradient
from .visibility import Batching, Sizes

# Kernels take the fields of `Sizes` one by one: Triton would recompile on the values inside a tuple.
SIZES = Sizes._fields
MAX_TOKEN_STRIDE = 2**23  # offsets within a tile of up to 256 tokens are 32-bit


class View(NamedTuple):
    """A `[batch, token, head, dim]` tensor whose rows are contiguous and 16-byte aligned, with its other strides."""

    data: Any
    batch: Any
    token: Any
    head: Any


def view(x: Tensor, step: int = 8, most: int = MAX_TOKEN_STRIDE) -> View:
    """Copies `x` only if its rows are not runs that start at multiples of `step` elements from an aligned address."""
    *batch, token, head, dim = x.stride()
    stride = batch[0] if batch else 0
    if dim != 1 or (stride | token | head) % step or x.data_ptr() % 16 or token >= most:
        return view(x.new_empty(x.shape).copy_(x), step, most)
    return View(x, stride, token, head)


def matrix_strides(x: Tensor) -> tuple[int, int]:
    """Of a small tensor of up to two dimensions, broadcast to a matrix."""
    row, column = (0, 0, *x.stride())[-2:] if x.numel() > 1 else (0, 0)
    return row, column


def power_of_two(size: int, least: int, most: int) -> int:
    """The first from `least` that holds `size` or `most`."""
    return least if least >= size or least >= most else power_of_two(size, 2 * least, most)


def sizes(problem: Problem) -> Sizes:
    *_, k_len, heads, _ = problem.k.shape
    cu = problem.cu_seqlens_q
    batch = problem.q.shape[0] if cu is None else cu.shape[0] - 1
    offset = problem.q_offset if cu is None and problem.q_offsets is None else 0
    return Sizes(batch, heads, problem.q.shape[-3], k_len, offset - problem.left, offset + problem.right + 1)


def batching(problem: Problem) -> Batching:
    """Launches one small kernel if there is a key mask."""
    key_mask, q_offsets, spans = problem.key_mask, problem.q_offsets, None
    if key_mask is not None:
        batch, k_len = key_mask.shape
        key_mask = contiguous(key_mask).view(torch.uint8)
        spans = key_mask.new_empty(batch, 3, dtype=torch.int32)
        launch(mask_spans, batch, key_mask, spans, k_len, num_warps=8)
    if q_offsets is not None:
        batch = problem.q.shape[0]
        q_offsets = contiguous(q_offsets) if q_offsets.numel() == batch else q_offsets.new_empty(batch).copy_(q_offsets)
    return Batching(key_mask, spans, q_offsets, contiguous(problem.cu_seqlens_q), contiguous(problem.cu_seqlens_k))


def tile_count(problem: Problem, batch: int, rows: int, tile: int) -> int:
    """The number of tile indices that `visibility.locate` takes, for a token axis of `rows` rows."""
    return rows // tile + batch + 2 if problem.packed else -(-rows // tile) * batch


def empty_statistics(lse: Tensor) -> Tensor:
    """The buffer that `softmax.statistics` indexes."""
    *batch_heads, q_len = lse.shape
    return lse.new_empty(*batch_heads, q_len + q_len % 2, 2)


def launch_sink_gradient(sinks: Tensor | None, lse: Tensor, stats: Tensor, dsinks: Tensor) -> None:
    if sinks is not None:
        *batch, heads, q_len = lse.shape
        launch(sink_gradient, heads, contiguous(sinks), stats, dsinks, math.prod(batch) * q_len, q_len, num_warps=32)
