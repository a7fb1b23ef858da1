"""Turns a problem on a KV cache into launches of this backend's kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import device, tables
from ..common import decoding, dependent
from ..common.arguments import contiguous, matrix_strides, view
from ..common.decoding import Append, Chunks, Decoder, Division, Prefiller, Tensors
from ..common.launching import launch
from ..problem import CacheProblem
from ..recording import each_call
from . import options
from .cache_tiles import KOrV, Scale
from .choice import arithmetic, fewest_rows, keywords, tiles_of
from .decode import append_apart, decode
from .forward import forward
from .options import Tiles
from .partials import combine
from .scoring import precision, scoring

REGISTERS_AN_SM = 2**16


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    decoding.run(problem, out, lse, decoder(problem), prefiller(problem))


def decoder(problem: CacheProblem) -> Decoder:
    """A packed call's tiles go by its mean sequence. They stay small, since any sequence may have one token."""
    tiles, chunk = tiles_of(options.KVCACHE, problem), tiles_of(options.CHUNK, problem)
    rows, sequences = problem.q.shape[-3] * problem.group, problem.batch if problem.packed else 1
    if rows > tiles.ROWS * sequences:
        small = chunk.ROWS > 2 * tiles.ROWS and (problem.packed or rows <= 2 * tiles.ROWS)
        tiles = tiles._replace(ROWS=2 * tiles.ROWS) if small else chunk
    tiles = tiles._replace(ROWS=max(tiles.ROWS, fewest_rows(problem)))
    return Decoder(tiles.ROWS, partial(_decode, tiles))


def prefiller(problem: CacheProblem) -> Prefiller:
    work = tables.prefill_work(problem)
    own_tile = problem.quantised and options.FP8_FORWARD.key in tables.entry(problem, work)
    tiles = tiles_of(options.FP8_FORWARD if own_tile else options.FORWARD, problem, work)
    blocks_an_sm = REGISTERS_AN_SM // (32 * tiles.num_warps * (tiles.maxnreg or 256))
    return Prefiller(tiles.ROWS, tiles.KEYS, problem.group, blocks_an_sm, partial(_prefill, tiles))


def merge_chunks(problem: CacheProblem, tensors: Tensors, chunks: Chunks) -> None:
    """Finishes the tiles that were cut, for either backend's forward kernel."""
    if chunks.cut_tiles is not None:
        _, heads, rows, _ = chunks.partials.shape
        results = chunks.partials, tensors.out, tensors.lse, problem.sinks, chunks.cut_tiles
        sizes = 1, heads, problem.q.shape[-3], problem.v_cache.shape[3], problem.q.shape[-2] // heads
        blocks = chunks.cut_tiles.shape[0] * heads, min(rows, 32)
        merging = dependent.options() | arithmetic(problem)
        launch(combine, blocks, *results, *sizes, rows, problem.packed, 16, num_warps=1, **merging)


def _decode(tiles: Tiles, problem: CacheProblem, tensors: Tensors, division: Division) -> None:
    (pages, page_size, heads, dim), v_dim = problem.k_cache.shape, problem.v_cache.shape[3]
    problem, (k_scale, v_scale) = decoding.aligned(problem), _scales(problem)
    sinks, key_mask = problem.sinks, problem.key_mask
    k = KOrV(tensors.k_cache, None if problem.k is None else view(problem.k), k_scale)
    v = KOrV(tensors.v_cache, None if problem.v is None else view(problem.v), v_scale)
    page = None if problem.block_table is None else page_size
    cache = *decoding.requests(problem), k, v, problem.block_table, heads, pages, dim, v_dim, page, division.maxima
    partials = tensors.lse if division.partials is None else division.partials
    early = dependent.options()
    if division.tiles:
        mask = (None, 0) if key_mask is None else (contiguous(key_mask).view(torch.uint8), key_mask.shape[1])
        operands = division.pieces, tensors.q, tensors.out, tensors.lse, partials, sinks, *mask, scoring(problem)
        numbers = problem.right, int(division.append != Append.APART)
        constants = problem.group, _has_fp8(problem), precision(problem.q)
        blocks = division.tiles * heads, division.splits
        launch(decode, blocks, *cache, *operands, *numbers, *constants, **_keywords(problem, tiles), **early)
    if division.partials is not None:
        results = partials, tensors.out, tensors.lse, sinks, division.pieces
        tokens, merging = problem.q.shape[-3], early | arithmetic(problem)
        sizes = division.splits, heads, tokens, v_dim, problem.group
        if division.pieces is None:
            launch(combine, tensors.lse.numel(), *results, *sizes, None, None, 32, **merging)
        else:  # most tiles have two or three parts, and all these small blocks should be resident at once
            mean = tokens // (problem.batch + 1) + 1 if problem.packed else tokens
            blocks = division.tiles // division.waves * heads, each_call(min, tiles.ROWS, mean * problem.group)
            merging |= {"WAVES": division.waves}
            launch(combine, blocks, *results, *sizes, tiles.ROWS, problem.packed, 16, num_warps=1, **merging)
    if division.append_tiles:
        launch(append_apart, division.append_tiles * heads, *cache, **early)


def _prefill(tiles: Tiles, problem: CacheProblem, tensors: Tensors, chunks: Chunks) -> None:
    batching, sizes = decoding.batching(problem, chunks), decoding.sizes(problem)
    constants = problem.group, problem.q.shape[-1], problem.v_cache.shape[3], precision(problem.q)
    shared = problem.sinks, batching, scoring(problem), *sizes, *constants
    k_scale, v_scale = _scales(problem)
    cached = {"partials": chunks.partials, "k_scale": k_scale, "v_scale": v_scale, "HAS_FP8": _has_fp8(problem)}
    launch(forward, chunks.most_entries * sizes.heads, *tensors, *shared, **cached, **_keywords(problem, tiles))
    merge_chunks(problem, tensors, chunks)


def _scales(problem: CacheProblem) -> list[Scale | None]:
    return [None if x is None else Scale(x, *matrix_strides(x)) for x in (problem.k_scale, problem.v_scale)]


def _has_fp8(problem: CacheProblem) -> bool:
    return problem.quantised and device.current().capability >= 89


def _keywords(problem: CacheProblem, tiles: Tiles) -> dict[str, Any]:
    """A block table's loads take half of the stages."""
    return keywords(
        problem, tiles if problem.block_table is None else tiles._replace(num_stages=2 * tiles.num_stages - 1)
    )
