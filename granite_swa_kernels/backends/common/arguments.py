"""Turns a `Problem` into kernel arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from .reductions import mask_spans, sink_gradient
from .visibility import Batching, Sizes

# Kernels take the fields of `Sizes` one by one: Triton would recompile on the values inside a tuple.
SIZES = Sizes._fields


class View(NamedTuple):
    """A `[batch, token, head, dim]` tensor whose rows are contiguous and 16-byte aligned, with its other strides."""

    data: Any
    batch: Any
    token: Any
    head: Any


def view(x: Tensor) -> View:
    """Copies `x` only if its rows cannot be read with 16-byte loads."""
    *batch, token, head, dim = x.stride()
    stride = batch[0] if batch else 0
    if dim != 1 or (stride | token | head) % 8 or x.data_ptr() % 16:
        return view(x.new_empty(x.shape).copy_(x))
    return View(x, stride, token, head)


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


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
        key_mask = key_mask.contiguous().view(torch.uint8)
        spans = key_mask.new_empty(batch, 3, dtype=torch.int32)
        mask_spans[(batch,)](key_mask, spans, k_len, num_warps=8)
    if q_offsets is not None:
        q_offsets = q_offsets.expand(problem.q.shape[0]).contiguous()
    return Batching(key_mask, spans, q_offsets, contiguous(problem.cu_seqlens_q), contiguous(problem.cu_seqlens_k))


def tile_count(problem: Problem, batch: int, rows: int, tile: int) -> int:
    """The number of tile indices that `visibility.locate` takes, for a token axis of `rows` rows."""
    return rows // tile + batch + 2 if problem.packed else -(-rows // tile) * batch


def launch_sink_gradient(problem: Problem, lse: Tensor, delta: Tensor, dsinks: Tensor) -> None:
    if problem.sinks is not None:
        heads, q_len = lse.shape[-2:]
        sink_gradient[(heads,)](problem.sinks.contiguous(), lse, delta, dsinks, lse.numel() // heads, q_len, num_warps=32)
