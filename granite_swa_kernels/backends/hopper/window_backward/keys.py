"""The dK/dV consumers.

The sums are transposed, `[head dim, keys]`: a matmul's rows come in 64s, but its columns need not. The registers hold
144 keys, which is what 16 queries see. So a q tile's first 16 queries come first, for all heads. That completes the
oldest 16 keys, and the newest 16 take their registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common.arguments import SIZES
from ...common.visibility import Batching, Sizes, locate, seen_keys
from .. import pipelines, registers, tiles, transfers
from ..compat import tma_store
from ..pipelines import K, Pipeline, buffer, slot
from ..tiles import ROWS, Run
from ..transfers import Array
from ..triangles import WIDTH
from .shared import END, MIDDLE, SUBTILE, TILES, Shared, first_key, reaches, read, steps


class Gradient(NamedTuple):
    """`rows.T @ weights`, summed over the steps: dO and P give dV, and q and dS give dK."""

    result: Array
    scale: gl.tensor
    rows: gl.shared_memory_descriptor
    weights: Pipeline
    staging: gl.shared_memory_descriptor


@gluon.jit
def _add(
    sums: gl.tuple, gradients: gl.tuple, shared: Shared, n: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Adds `COUNT` rows of step `n`, from row `FIRST`."""
    n = registers.uniform(n)
    added: gl.tuple = ()
    # Or LLVM writes their zeros between the matmuls, and ptxas serialises those.
    sums = [(registers.here(x[0]), registers.here(x[1])) for x in sums]
    pipelines.wait(shared.rows, n)
    for i in gl.static_range(len(sums)):
        weights = gradients[i].weights
        pipelines.wait(weights, n)
        a = slot(gradients[i].rows, n).slice(FIRST, COUNT, 0).permute((1, 0))
        middle = hopper.warpgroup_mma(a, buffer(weights, n, MIDDLE).slice(FIRST, COUNT, 0), sums[i][0], is_async=True)
        end = hopper.warpgroup_mma(a, buffer(weights, n, END).slice(FIRST, COUNT, 0), sums[i][1], is_async=True)
        middle, end = hopper.warpgroup_mma_wait(0, deps=[middle, end])
        added += ((middle, end),)
        if FIRST + COUNT == ROWS:
            pipelines.release(weights, n)
    if FIRST + COUNT == ROWS:
        pipelines.release(shared.rows, n)
    return added


@gluon.jit
def _stage(gradient: Gradient, x: gl.tensor) -> None:
    if gradient.scale is not None:
        x *= gradient.scale
    transfers.stage(gradient.staging.index(0), x.to(gradient.staging.dtype).permute((1, 0)))


@gluon.jit
def _store(gradient: Gradient, shared: Shared, done: gl.tensor, part: gl.tensor) -> None:
    """The staged keys, which are the q tile's 16 of number `part`."""
    q_tile, staging = read(shared, registers.afresh(done)), gradient.staging.index(0)
    run = Run(q_tile.batch, q_tile.kv_head, first_key(q_tile) + part * SUBTILE)
    if (run.first >= q_tile.owned_begin) & (run.first + SUBTILE <= q_tile.owned_end):
        tma_store(gradient.result.descriptor, [run.batch, run.head, run.first, 0], staging)
    elif (run.first + SUBTILE > q_tile.owned_begin) & (run.first < q_tile.owned_end):
        transfers.store_rows(gradient.result.view, staging, run, q_tile.owned_begin, q_tile.owned_end)


@gluon.jit
def _end_first_subtile(
    gradient: Gradient, sums: gl.tuple, shared: Shared, done: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    _stage(gradient, sums[1])
    _store(gradient, shared, done, 2 * tile)
    return sums[0], gl.zeros_like(sums[1])


@gluon.jit
def _end_second_subtile(
    gradient: Gradient, sums: gl.tuple, shared: Shared, done: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    """The ring's oldest 32 keys leave it for the newest: 16 are complete, and 16 become the `end`.

    The store comes between the two moves, where it has the registers of the `end`.
    """
    parts = tiles.split(sums[:1], 8)
    complete: gl.tuple = ()
    ring: gl.tuple = ()
    for i in gl.static_range(4):
        x = parts[2 * i]
        if (done + tile) & 3 == i:
            _stage(gradient, x)
            x = sums[1]
        complete += (x,)
    _store(gradient, shared, done, 2 * tile + 1)
    end, turn = gl.zeros_like(sums[1]), registers.afresh(done + tile) & 3
    for i in gl.static_range(4):
        x = parts[2 * i + 1]
        if turn == i:
            end, x = registers.here(x), gl.zeros_like(x)  # a branch, and not a select of each register
        ring += complete[i], x
    return tiles.join(ring), end


@gluon.jit
def _each(
    END: gl.constexpr, gradients: gl.tuple, sums: gl.tuple, shared: Shared, done: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    ended: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        ended += (END(gradients[i], sums[i], shared, done, tile),)
    return ended


@gluon.jit
def dkv_consumer(gradients: gl.tuple, shared: Shared, GROUP: gl.constexpr) -> None:
    """Each gradient has two sums, for the `middle` and the `end` of its weights."""
    DIM: gl.constexpr = shared.kv.buffers[K].shape[2]
    STEPS: gl.constexpr = steps(GROUP)
    sums = [(tiles.zeros(WIDTH, DIM), tiles.zeros(SUBTILE, DIM)) for _gradient in gradients]
    done = 0
    while reaches(shared, done):
        for step in range(STEPS // 2):
            sums = _add(sums, gradients, shared, done * STEPS + step, 0, ROWS)
        if STEPS % 2:  # the middle step has rows of both subtiles
            sums = _add(sums, gradients, shared, done * STEPS + STEPS // 2, 0, ROWS // 2)
        sums = _each(_end_first_subtile, gradients, sums, shared, done, 0)
        if STEPS % 2:
            sums = _add(sums, gradients, shared, done * STEPS + STEPS // 2, ROWS // 2, ROWS // 2)
        for step in range(STEPS - STEPS // 2, STEPS):
            sums = _add(sums, gradients, shared, done * STEPS + step, 0, ROWS)
        for tile in range(gl.where(registers.uniform(read(shared, done).last) != 0, TILES, 1)):
            if tile > 0:
                sums = _each(_end_first_subtile, gradients, sums, shared, done, tile)
            sums = _each(_end_second_subtile, gradients, sums, shared, done, tile)
        done = registers.afresh(done)
        pipelines.release(shared.q_tiles, done)
        done += 1
    registers.leave()


@triton.jit(do_not_specialize=SIZES)
def zero_unseen(
    dk: tl.tensor,
    dv: tl.tensor,
    batching: Batching,
    batch: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Zeroes the gradients of the keys that no query sees, which the q tiles may not pass. One block has 128 keys."""
    sizes = Sizes(batch, heads, q_len, k_len, lo, hi)
    sequence, tile = locate(batching, sizes, tl.program_id(0), 1, WIDTH, True)
    begin, end = seen_keys(sequence)
    keys = sequence.k_begin + tile * WIDTH + tl.arange(0, WIDTH)[:, None]
    unseen = (keys < sequence.k_end) & ((keys < begin) | (keys >= end))
    for head in range(heads):
        at = ((sequence.batch.to(tl.int64) * k_len + keys) * heads + head) * DIM + tl.arange(0, DIM)
        tl.store(dk + at, 0.0, unseen)
        tl.store(dv + at, 0.0, unseen)
