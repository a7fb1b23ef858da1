"""The Triton backend: every option, on sm_80 and newer."""

from typing import Any

import torch
from torch import Tensor

from .. import tables
from ..common import arguments
from ..common.arguments import contiguous, launch, tile_count, view
from ..problem import Gradients, Problem
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .forward import forward as forward_kernel
from .tiles import Scoring


def refusal(problem: Problem) -> str | None:
    return "it has no float64 kernels" if problem.q.dtype == torch.float64 else None


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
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


def _whole_rows(problem: Problem, tiles: dict[str, Any]) -> dict[str, Any]:
    """A table's `TAIL` is the most that fits. Takes the least that holds a tile's keys, or else loops over them."""
    if "TAIL" not in tiles:
        return tiles
    tokens = (tiles["ROWS"] + 2 * problem.group - 2) // problem.group  # the most that a tile touches
    excess = problem.width + tokens - 1 - tiles["KEYS"]
    if excess > tiles["TAIL"]:
        return {**tiles, "KEYS": min(tiles["KEYS"], 64), "TAIL": 0}
    return {**tiles, "TAIL": 1 << (max(excess, 16) - 1).bit_length()}


def _scoring(problem: Problem) -> Scoring:
    dropout = problem.dropout_p or None, problem.seed
    if problem.softcap is not None:
        return Scoring(problem.softcap, problem.scale / problem.softcap, True, *dropout)
    if problem.scale < arguments.MIN_SCALE:
        return Scoring(1.0, problem.scale, None, *dropout)
    return Scoring(problem.scale, None, None, *dropout)


def _constants(problem: Problem) -> tuple[int, int, int, str]:
    """GROUP, DIM, V_DIM and PRECISION."""
    exact = problem.q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return problem.group, problem.q.shape[-1], problem.v.shape[-1], "ieee" if exact else "tf32"
