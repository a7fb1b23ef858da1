"""Turns a problem into launches of this backend's kernels."""

from torch import Tensor

from .. import tables
from ..common import arguments, decoding
from ..common.arguments import View, contiguous, tile_count, view
from ..common.launching import launch
from ..problem import Gradients, Problem, RopeProblem
from ..recording import fixed
from ..registry import spelled
from . import options
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .cache_launch import decoder as decoder
from .cache_launch import kvcache
from .choice import keywords, tiles_of
from .forward import forward as forward_kernel
from .options import Tiles
from .projection import project as project
from .rope import TILE, rotate_rows
from .scoring import precision, scoring


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if (cached := decoding.as_cached(problem)) is not None:
        return kvcache(cached, out, lse)
    sizes = arguments.sizes(problem)
    tiles = tiles_of(options.FORWARD, problem)
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles.ROWS) * sizes.heads
    views = map(view, (problem.q, problem.k, problem.v, out))
    shared = arguments.batching(problem), scoring(problem), *sizes, *_constants(problem)
    launch(forward_kernel, blocks, *views, lse, contiguous(problem.sinks), *shared, **keywords(problem, tiles))


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    sizes = arguments.sizes(problem)
    q, k, v, o, do, dq, dk, dv = map(view, (problem.q, problem.k, problem.v, out, dout, *grads[:3]))
    shared = arguments.batching(problem), scoring(problem), *sizes, *_constants(problem)
    lse = contiguous(lse)
    stats = arguments.empty_statistics(lse)

    tiles = _whole_rows(problem, tables.options(options.DQ, problem))
    blocks = tile_count(problem, sizes.batch, sizes.q_len * problem.group, tiles.ROWS) * sizes.heads
    launch(backward_queries, blocks, q, k, v, o, do, dq, lse, contiguous(dlse), stats, *shared, **spelled(tiles))

    tiles = tables.options(options.DKV, problem)
    blocks = tile_count(problem, sizes.batch, sizes.k_len, tiles.KEYS) * sizes.heads
    launch(backward_keys, blocks, q, k, v, do, dk, dv, stats, *shared, **spelled(tiles))
    arguments.launch_sink_gradient(problem.sinks, lse, stats, grads.dsinks)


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


def _whole_rows(problem: Problem, tiles: Tiles) -> Tiles:
    """A table's `TAIL` is the most that fits. Takes the least that holds a tile's keys, or else loops over them."""
    if not tiles.TAIL:
        return tiles
    tokens = (tiles.ROWS + 2 * problem.group - 2) // problem.group  # the most that a tile touches
    excess = problem.width + tokens - 1 - tiles.KEYS
    if excess > tiles.TAIL:
        return tiles._replace(KEYS=min(tiles.KEYS, 64), TAIL=0)
    return tiles._replace(TAIL=arguments.power_of_two(excess, 16, tiles.TAIL))


def _constants(problem: Problem) -> tuple[int, int, int, str]:
    """GROUP, DIM, V_DIM and PRECISION."""
    return problem.group, problem.q.shape[-1], problem.v.shape[-1], precision(problem.q)
