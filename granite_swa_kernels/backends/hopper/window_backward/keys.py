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
from ..tiles import ROWS, TileOrigin
from ..triangles import WIDTH
from . import dq
from .shared import (
    EDGE,
    MIDDLE,
    PAIR,
    SUBTILE,
    TILES,
    Gradient,
    Shared,
    Step,
    first_key,
    has_q_tile,
    read_q_tile,
    slide_window,
    step_count,
)


class Product(NamedTuple):
    """`rows.T @ weights`, over the steps: dO and P give dV, and q and dS give dK."""

    gradient: Gradient
    rows: gl.shared_memory_descriptor
    weights: Pipeline


@gluon.jit
def _add(
    sums: gl.tuple, products: gl.tuple, shared: Shared, n: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Adds `COUNT` rows of step `n`, from row `FIRST`."""
    n = registers.uniform(n)
    added: gl.tuple = ()
    # Or LLVM writes their zeros between the matmuls, and ptxas serialises those.
    sums = [(registers.here(x[0]), registers.here(x[1])) for x in sums]
    pipelines.wait(shared.rows, n)
    for i in gl.static_range(len(sums)):
        weights = products[i].weights
        pipelines.wait(weights, n)
        a = slot(products[i].rows, n).slice(FIRST, COUNT, 0).permute((1, 0))
        middle = hopper.warpgroup_mma(a, buffer(weights, n, MIDDLE).slice(FIRST, COUNT, 0), sums[i][0], is_async=True)
        edge = hopper.warpgroup_mma(a, buffer(weights, n, EDGE).slice(FIRST, COUNT, 0), sums[i][1], is_async=True)
        middle, edge = hopper.warpgroup_mma_wait(0, deps=[middle, edge])
        added += ((middle, edge),)
        if FIRST + COUNT == ROWS:
            pipelines.release(weights, n)
    if FIRST + COUNT == ROWS:
        pipelines.release(shared.rows, n)
    return added


@gluon.jit
def _compute_dq(
    gradient: Gradient, sums: gl.tuple, shared: Shared, step: Step, PART: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """dQ borrows the registers of the `edge`, which waits in those that no matmul can use."""
    zero = registers.zero_from(step.n)
    parked = registers.moved(sums[1], zero)
    pipelines.wait(shared.ds, step.n)
    if registers.uniform(read_q_tile(shared, step.q_index).owned) != 0:
        dq.from_shared(gradient, shared, step, PART, GROUP)
    pipelines.release(shared.ds, step.n)
    return sums[0], registers.moved(parked, zero)


@gluon.jit
def _stage(gradient: Gradient, x: gl.tensor) -> None:
    if gradient.scale is not None:
        x *= gradient.scale
    transfers.stage(gradient.staging.index(0), x.to(gradient.staging.dtype).permute((1, 0)))


@gluon.jit
def _store(gradient: Gradient, shared: Shared, q_index: gl.tensor, strip: gl.tensor) -> None:
    """The staged keys, which are the q tile's strip of this number."""
    q_tile, staging = read_q_tile(shared, registers.afresh(q_index)), gradient.staging.index(0)
    origin = TileOrigin(q_tile.batch, q_tile.kv_head, first_key(q_tile) + strip * SUBTILE)
    if (origin.first >= q_tile.owned_begin) & (origin.first + SUBTILE <= q_tile.owned_end):
        tma_store(gradient.result.descriptor, [origin.batch, origin.head, origin.first, 0], staging)
    elif (origin.first + SUBTILE > q_tile.owned_begin) & (origin.first < q_tile.owned_end):
        transfers.store_rows(gradient.result.view, staging, origin, q_tile.owned_begin, q_tile.owned_end)


@gluon.jit
def _end_first_subtile(
    gradient: Gradient, sums: gl.tuple, shared: Shared, q_index: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    _stage(gradient, sums[1])
    _store(gradient, shared, q_index, 2 * tile)
    return sums[0], gl.zeros_like(sums[1])


@gluon.jit
def _end_second_subtile(
    gradient: Gradient, sums: gl.tuple, shared: Shared, q_index: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    """The window moves on by 32 keys. The middle's oldest 16 are complete, and its next 16 become the `edge`."""
    strips = tiles.split(sums[:1], 8)
    _stage(gradient, strips[0])
    _store(gradient, shared, q_index, 2 * tile + 1)
    # Each move frees the next one's target. ptxas would spill to rename them at once.
    zero = registers.zero_from(q_index)
    even = [registers.moved(x, zero) for x in (strips[2], strips[4], strips[6], sums[1])]
    odd = [registers.moved(x, zero) for x in (strips[1], strips[3], strips[5], strips[7])]
    middle = even[0], odd[1], even[1], odd[2], even[2], odd[3], even[3], registers.moved(gl.zeros_like(sums[1]), zero)
    return tiles.join(middle), odd[0]


@gluon.jit
def _each(
    END_SUBTILE: gl.constexpr, products: gl.tuple, sums: gl.tuple, shared: Shared, q_index: gl.tensor, tile: gl.tensor
) -> gl.tuple:
    ended: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        ended += (END_SUBTILE(products[i].gradient, sums[i], shared, q_index, tile),)
    return ended


@gluon.jit
def dkv_consumer(
    products: gl.tuple, query_gradient: Gradient, shared: Shared, GROUP: gl.constexpr, DQ_PART: gl.constexpr
) -> None:
    """Each of the `products` has two sums, for the `middle` and the `edge` of its weights."""
    DIM: gl.constexpr = shared.kv.buffers[K].shape[2]
    STEPS: gl.constexpr = step_count(GROUP)
    sums: gl.tuple = [(tiles.zeros(WIDTH, DIM), tiles.zeros(SUBTILE, DIM)) for _product in products]
    q_index, kv_loaded = 0, 0
    while tl.condition(has_q_tile(shared, q_index), disable_licm=DQ_PART is not None):
        if DQ_PART is not None:
            kv_loaded = slide_window(shared, q_index, kv_loaded)
        for i in tl.range(STEPS, disable_licm=True):
            n = q_index * STEPS + i
            if STEPS % 2 and i == STEPS // 2:  # this step has rows of both subtiles
                sums = _add(sums, products, shared, n, 0, PAIR)
                sums = _each(_end_first_subtile, products, sums, shared, q_index, 0)
                sums = _add(sums, products, shared, n, PAIR, PAIR)
            else:
                sums = _add(sums, products, shared, n, 0, ROWS)
            if DQ_PART is not None:
                step = Step(registers.uniform(n), registers.uniform(q_index), registers.uniform(kv_loaded - TILES))
                sums = (_compute_dq(query_gradient, sums[0], shared, step, DQ_PART, GROUP),)
            if STEPS % 2 == 0 and i + 1 == STEPS // 2:
                sums = _each(_end_first_subtile, products, sums, shared, q_index, 0)
        for tile in range(gl.where(registers.uniform(read_q_tile(shared, q_index).last) != 0, TILES, 1)):
            if tile > 0:
                sums = _each(_end_first_subtile, products, sums, shared, q_index, tile)
            sums = _each(_end_second_subtile, products, sums, shared, q_index, tile)
        q_index = registers.afresh(q_index)
        pipelines.release(shared.q_tiles, q_index)
        q_index += 1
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
