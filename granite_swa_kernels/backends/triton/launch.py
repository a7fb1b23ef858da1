"""Turns a problem into launches of this backend's kernels."""

from typing import Any

import torch
from torch import Tensor

from .. import device, tables
from ..common import arguments, decoding
from ..common.arguments import contiguous, launch, tile_count, view
from ..problem import CacheProblem, Gradients, Problem
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .cache_tiles import KOrV, Scale
from .decode import append_apart, combine, decode
from .forward import forward as forward_kernel
from .tiles import Scoring


def refusal(problem: Problem | CacheProblem) -> str | None:
    return "it has no float64 kernels" if problem.q.dtype == torch.float64 else None


cache_refusal = refusal


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if (cached := _as_decoding(problem)) is not None:
        return kvcache(cached, out, lse)
    sizes = arguments.sizes(problem)
    tiles = tables.entry(problem)["triton.forward"]
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles["ROWS"]) * sizes.heads
    views = map(view, (problem.q, problem.k, problem.v, out))
    shared = arguments.batching(problem), _scoring(problem), *sizes, *_constants(problem)
    launch(forward_kernel, blocks, *views, lse, contiguous(problem.sinks), *shared, **tiles)


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    sizes = arguments.sizes(problem)
    entry = tables.entry(problem)
    q, k, v, o, do, dq, dk, dv = map(view, (problem.q, problem.k, problem.v, out, dout, *grads[:3]))
    shared = arguments.batching(problem), _scoring(problem), *sizes, *_constants(problem)
    lse = lse.contiguous()
    stats = arguments.empty_statistics(lse)

    tiles = _whole_rows(problem, entry["triton.dq"])
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles["ROWS"]) * sizes.heads
    launch(backward_queries, blocks, q, k, v, o, do, dq, lse, contiguous(dlse), stats, *shared, **tiles)

    tiles = entry["triton.dkv"]
    blocks = tile_count(problem, sizes.batch, sizes.k_len, tiles["KEYS"]) * sizes.heads
    launch(backward_keys, blocks, q, k, v, do, dk, dv, stats, *shared, **tiles)
    arguments.launch_sink_gradient(problem, stats, grads.dsinks)


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    batch, heads, tokens = lse.shape
    pages, page_size, kv_heads, dim = problem.k_cache.shape
    entry, v_dim, lengths = tables.entry(problem), out.shape[3], problem.lengths
    tiles = entry["triton.kvcache"]
    tiles = tiles if tokens * problem.group <= tiles["ROWS"] else entry["triton.chunk"]
    if problem.block_table is not None:  # its loads take half of the stages
        tiles = tiles | {"num_stages": 2 * tiles["num_stages"] - 1}
    plan = decoding.plan(problem, tiles["ROWS"], lse)
    fused, sinks = plan.append != decoding.Append.APART, contiguous(problem.sinks)
    mask = (
        (None, 0)
        if problem.key_mask is None
        else (contiguous(problem.key_mask).view(torch.uint8), problem.key_mask.shape[1])
    )
    with decoding.cache_views(problem) as (k_cache, v_cache):
        k = KOrV(k_cache, None if problem.k is None else view(problem.k), _scale(problem.k_scale, batch, kv_heads))
        v = KOrV(v_cache, None if problem.v is None else view(problem.v), _scale(problem.v_scale, batch, kv_heads))
        length = (lengths, 0) if isinstance(lengths, int) else (lengths, lengths.expand(batch).stride(0))
        sizes = kv_heads, problem.new_tokens, problem.capacity, problem.limit, pages
        page = None if problem.block_table is None else page_size
        cache = k, v, contiguous(problem.block_table), *length, *sizes, dim, v_dim, page
        tensors = view(problem.q), view(out), lse, plan.partials, sinks, *mask, _scoring(problem)
        numbers = batch, tokens, problem.left, problem.right, int(fused)
        constants = problem.group, problem.quantised and device.current().capability >= 89, _precision(problem.q)
        launch(decode, (batch * kv_heads * plan.tiles, plan.splits), *cache, *tensors, *numbers, *constants, **tiles)
        if not fused:
            launch(append_apart, (batch * kv_heads, 8), *cache)
    if plan.splits > 1:
        launch(combine, lse.numel(), plan.partials, view(out), lse, sinks, plan.splits, heads, tokens, v_dim)


def _as_decoding(problem: Problem) -> CacheProblem | None:
    """A few queries at the end of their keys are a step on a full cache, whose kernels can split the keys."""
    q, k, v, tokens, slots = *problem[:3], problem.q.shape[-3], problem.k.shape[-3]
    aligned = not problem.packed and problem.q_offsets is None and problem.q_offset == slots - tokens
    if not aligned or not slots or problem.dropout_p or tokens * problem.group > tables.FEW_ROWS:
        return None
    options = problem.left, problem.right, problem.scale, problem.softcap, None
    return CacheProblem(
        q, k, v, slots, problem.sinks, None, None, None, problem.key_mask, None, None, slots, slots, *options
    )


def _scale(scale: Tensor | None, batch: int, heads: int) -> Scale | None:
    return None if scale is None else Scale(scale, *scale.expand(batch, heads).stride())


def _whole_rows(problem: Problem, tiles: dict[str, Any]) -> dict[str, Any]:
    """A table's `TAIL` is the most that fits. Takes the least that holds a tile's keys, or else loops over them."""
    if "TAIL" not in tiles:
        return tiles
    tokens = (tiles["ROWS"] + 2 * problem.group - 2) // problem.group  # the most that a tile touches
    excess = problem.width + tokens - 1 - tiles["KEYS"]
    if excess > tiles["TAIL"]:
        return {**tiles, "KEYS": min(tiles["KEYS"], 64), "TAIL": 0}
    return {**tiles, "TAIL": 1 << (max(excess, 16) - 1).bit_length()}


def _scoring(problem: Problem | CacheProblem) -> Scoring:
    dropout = (problem.dropout_p or None, problem.seed) if isinstance(problem, Problem) else (None, None)
    if problem.softcap is not None:
        return Scoring(problem.softcap, problem.scale / problem.softcap, True, *dropout)
    if problem.scale < arguments.MIN_SCALE:
        return Scoring(1.0, problem.scale, None, *dropout)
    return Scoring(problem.scale, None, None, *dropout)


def _constants(problem: Problem) -> tuple[int, int, int, str]:
    """GROUP, DIM, V_DIM and PRECISION."""
    return problem.group, problem.q.shape[-1], problem.v.shape[-1], _precision(problem.q)


def _precision(q: Tensor) -> str:
    return "ieee" if q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
