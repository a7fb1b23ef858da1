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
from ..triangles import WIDTH
from . import dq
from .shared import END, MIDDLE, PAIR, SUBTILE, TILES, Gradient, Shared, Step, first_key, reaches, read, steps


class Sum(NamedTuple):
    """`rows.T @ weights`, over the steps: dO and P give dV, and q and dS give dK."""

    gradient: Gradient
    rows: gl.shared_memory_descriptor
    weights: Pipeline


@gluon.jit
def _add(
    sums: gl.tuple, terms: gl.tuple, shared: Shared, n: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Adds `COUNT` rows of step `n`, from row `FIRST`."""
    n = registers.uniform(n)
    added: gl.tuple = ()
    # Or LLVM writes their zeros between the matmuls, and ptxas serialises those.
    sums = [(registers.here(x[0]), registers.here(x[1])) for x in sums]
    pipelines.wait(shared.rows, n)
    for i in gl.static_range(len(sums)):
        weights = terms[i].weights
        pipelines.wait(weights, n)
        a = slot(terms[i].rows, n).slice(FIRST, COUNT, 0).permute((1, 0))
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
def _give_dq(
    gradient: Gradient, sums: gl.tuple, shared: Shared, step: Step, PART: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """dQ borrows the registers of the `end`, which waits in those that no matmul can use."""
    zero = registers.zero_from(step.n)
    parked = registers.moved(sums[1], zero)
    pipelines.wait(shared.ds, step.n)
    if registers.uniform(read(shared, step.done).owned) != 0:
        dq.from_shared(gradient, shared, step, PART, GROUP)
    pipelines.release(shared.ds, step.n)
    return sums[0], registers.moved(parked, zero)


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
    """The window moves on by 32 keys. The middle's oldest 16 are complete, and its next 16 become the `end`."""
    parts = tiles.split(sums[:1], 8)
    _stage(gradient, parts[0])
    _store(gradient, shared, done, 2 * tile + 1)
    zero = registers.zero_from(done)  # Each move frees the next one's target. ptxas would spill to rename them at once.
    even = [registers.moved(x, zero) for x in (parts[2], parts[4], parts[6], sums[1])]
    odd = [registers.moved(x, zero) for x in (parts[1], parts[3], parts[5], parts[7])]
    middle = even[0], odd[1], even[1], odd[2], even[2], odd[3], even[3], registers.moved(gl.zeros_like(sums[1]), zero)
    return tiles.join(middle), odd[0]


@gluon.jit
def _each(
    END: gl.constexpr, terms: gl.tuple, sums: gl.tuple, shared: Shared, done: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    ended: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        ended += (END(terms[i].gradient, sums[i], shared, done, tile),)
    return ended


@gluon.jit
def dkv_consumer(
    terms: gl.tuple, query_gradient: Gradient, shared: Shared, GROUP: gl.constexpr, DQ_PART: gl.constexpr
) -> None:
    """Each of the `terms` has two sums, for the `middle` and the `end` of its weights."""
    DIM: gl.constexpr = shared.kv.buffers[K].shape[2]
    STEPS: gl.constexpr = steps(GROUP)
    sums: gl.tuple = [(tiles.zeros(WIDTH, DIM), tiles.zeros(SUBTILE, DIM)) for _term in terms]
    done, loaded = 0, 0
    while tl.condition(reaches(shared, done), disable_licm=DQ_PART is not None):
        if DQ_PART is not None:
            loaded = pipelines.slide(shared.kv, loaded, registers.uniform(read(shared, done).fresh), TILES)
        for i in tl.range(STEPS, disable_licm=True):
            n = done * STEPS + i
            if STEPS % 2 and i == STEPS // 2:  # this step has rows of both subtiles
                sums = _add(sums, terms, shared, n, 0, PAIR)
                sums = _each(_end_first_subtile, terms, sums, shared, done, 0)
                sums = _add(sums, terms, shared, n, PAIR, PAIR)
            else:
                sums = _add(sums, terms, shared, n, 0, ROWS)
            if DQ_PART is not None:
                step = Step(registers.uniform(n), registers.uniform(done), registers.uniform(loaded - TILES))
                sums = (_give_dq(query_gradient, sums[0], shared, step, DQ_PART, GROUP),)
            if STEPS % 2 == 0 and i + 1 == STEPS // 2:
                sums = _each(_end_first_subtile, terms, sums, shared, done, 0)
        for tile in range(gl.where(registers.uniform(read(shared, done).last) != 0, TILES, 1)):
            if tile > 0:
                sums = _each(_end_first_subtile, terms, sums, shared, done, tile)
            sums = _each(_end_second_subtile, terms, sums, shared, done, tile)
        done = registers.afresh(done)
        pipelines.release(shared.q_tiles, done)
        done += 1
    registers.leave(DQ_PART)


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
