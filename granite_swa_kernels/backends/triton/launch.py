"""Turns a problem into launches of this backend's kernels."""

import torch
from torch import Tensor

from .. import device, tables
from ..common import arguments, decoding
from ..common.arguments import View, contiguous, tile_count, view
from ..common.launching import launch
from ..problem import MIN_SCALE, CacheProblem, Gradients, Problem, RopeProblem
from ..recording import fixed, setting
from ..registry import spelled
from . import options
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .cache_tiles import KOrV, Scale
from .decode import append_apart, combine, decode
from .forward import forward as forward_kernel
from .options import Tiles
from .rope import TILE, rotate_rows
from .tiles import Scoring


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if (cached := _as_decoding(problem)) is not None:
        return kvcache(cached, out, lse)
    sizes = arguments.sizes(problem)
    tiles = tables.options(options.FORWARD, problem)
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles.ROWS) * sizes.heads
    views = map(view, (problem.q, problem.k, problem.v, out))
    shared = arguments.batching(problem), _scoring(problem), *sizes, *_constants(problem)
    launch(forward_kernel, blocks, *views, lse, contiguous(problem.sinks), *shared, **spelled(tiles))


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    sizes = arguments.sizes(problem)
    q, k, v, o, do, dq, dk, dv = map(view, (problem.q, problem.k, problem.v, out, dout, *grads[:3]))
    shared = arguments.batching(problem), _scoring(problem), *sizes, *_constants(problem)
    lse = contiguous(lse)
    stats = arguments.empty_statistics(lse)

    tiles = _whole_rows(problem, tables.options(options.DQ, problem))
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles.ROWS) * sizes.heads
    launch(backward_queries, blocks, q, k, v, o, do, dq, lse, contiguous(dlse), stats, *shared, **spelled(tiles))

    tiles = tables.options(options.DKV, problem)
    blocks = tile_count(problem, sizes.batch, sizes.k_len, tiles.KEYS) * sizes.heads
    launch(backward_keys, blocks, q, k, v, do, dk, dv, stats, *shared, **spelled(tiles))
    arguments.launch_sink_gradient(problem.sinks, lse, stats, grads.dsinks)


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    batch, heads, tokens = lse.shape
    pages, page_size, kv_heads, dim = problem.k_cache.shape
    v_dim, lengths = out.shape[3], problem.lengths
    tiles = tables.options(options.KVCACHE, problem)
    tiles = tiles if tokens * problem.group <= tiles.ROWS else tables.options(options.CHUNK, problem)
    if problem.block_table is not None:  # its loads take half of the stages
        tiles = tiles._replace(num_stages=2 * tiles.num_stages - 1)
    division = decoding.divide(problem, tiles.ROWS, lse)
    fused, sinks = division.append != decoding.Append.APART, contiguous(problem.sinks)
    mask = (
        (None, 0)
        if problem.key_mask is None
        else (contiguous(problem.key_mask).view(torch.uint8), problem.key_mask.shape[1])
    )
    with decoding.cache_views(problem) as (k_cache, v_cache):
        k = KOrV(k_cache, None if problem.k is None else view(problem.k), _scale(problem.k_scale))
        v = KOrV(v_cache, None if problem.v is None else view(problem.v), _scale(problem.v_scale))
        length = (problem.length, 0) if lengths is None else (lengths, arguments.matrix_strides(lengths)[1])
        sizes = kv_heads, problem.new_tokens, problem.capacity, problem.limit, pages
        page = None if problem.block_table is None else page_size
        cache = k, v, contiguous(problem.block_table), *length, *sizes, dim, v_dim, page
        tensors = view(problem.q), view(out), lse, division.partials, sinks, *mask, _scoring(problem)
        numbers = batch, tokens, problem.left, problem.right, int(fused)
        constants = problem.group, problem.quantised and device.current().capability >= 89, _precision(problem.q)
        blocks = batch * kv_heads * division.tiles, division.splits
        launch(decode, blocks, *cache, *tensors, *numbers, *constants, **spelled(tiles))
        if not fused:
            launch(append_apart, (batch * kv_heads, 8), *cache)
    if division.splits > 1:
        launch(combine, lse.numel(), division.partials, view(out), lse, sinks, division.splits, heads, tokens, v_dim)


def rope(problem: RopeProblem, q_out: Tensor, k_out: Tensor) -> None:
    batch, length, q_heads, dim = problem.q.shape
    k_heads, pairs = problem.k.shape[2], fixed(dim) // 2
    columns = arguments.power_of_two(pairs, 1, pairs)
    rows = TILE // columns
    blocks = -(-batch * length * (q_heads + k_heads) // rows)
    views = view(problem.q), view(problem.k), _table(problem.cos), _table(problem.sin)
    sizes = batch * length, length, problem.sign, q_heads, k_heads, pairs, rows, columns
    launch(rotate_rows, blocks, *views, q_out, k_out, *sizes)


def _table(x: Tensor) -> View:
    """`[B or 1, S, D / 2]`, which `view` takes for packed heads."""
    data, _, batch, token = view(x, most=2**62)  # the kernel's offsets are 64-bit
    return View(data, batch if x.shape[0] > 1 else 0, token, 0)


def _as_decoding(problem: Problem) -> CacheProblem | None:
    """A few queries at the end of their keys are a step on a full cache, whose kernels can split the keys."""
    q, k, v, tokens, slots = *problem[:3], problem.q.shape[-3], problem.k.shape[-3]
    aligned = not problem.packed and problem.q_offsets is None and problem.q_offset == slots - tokens
    if not aligned or not slots or problem.dropout_p or tokens * problem.group > tables.FEW_ROWS:
        return None
    tensors = None, problem.sinks, None, None, None, problem.key_mask, None, None
    scoring = problem.left, problem.right, problem.scale, problem.softcap
    return CacheProblem(q, k, v, *tensors, slots, slots, slots, *scoring, None)


def _scale(scale: Tensor | None) -> Scale | None:
    return None if scale is None else Scale(scale, *arguments.matrix_strides(scale))


def _whole_rows(problem: Problem, tiles: Tiles) -> Tiles:
    """A table's `TAIL` is the most that fits. Takes the least that holds a tile's keys, or else loops over them."""
    if not tiles.TAIL:
        return tiles
    tokens = (tiles.ROWS + 2 * problem.group - 2) // problem.group  # the most that a tile touches
    excess = problem.width + tokens - 1 - tiles.KEYS
    if excess > tiles.TAIL:
        return tiles._replace(KEYS=min(tiles.KEYS, 64), TAIL=0)
    return tiles._replace(TAIL=arguments.power_of_two(excess, 16, tiles.TAIL))


def _scoring(problem: Problem | CacheProblem) -> Scoring:
    dropout = (problem.dropout_p or None, problem.seed) if isinstance(problem, Problem) else (None, None)
    if problem.softcap is not None:
        return Scoring(problem.softcap, problem.scale / problem.softcap, True, *dropout)
    if problem.scale < MIN_SCALE:
        return Scoring(1.0, problem.scale, None, *dropout)
    return Scoring(problem.scale, None, None, *dropout)


def _constants(problem: Problem) -> tuple[int, int, int, str]:
    """GROUP, DIM, V_DIM and PRECISION."""
    return problem.group, problem.q.shape[-1], problem.v.shape[-1], _precision(problem.q)


def _precision(q: Tensor) -> str:
    exact = q.dtype == torch.float32 and setting(getattr, torch.backends.cuda.matmul, "fp32_precision") != "tf32"
    return "ieee" if exact else "tf32"
