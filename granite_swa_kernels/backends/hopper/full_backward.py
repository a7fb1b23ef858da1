"""The backward kernel for any window, with five matmuls.

Two consumer warpgroups keep dK and dV of 64 keys each, summed over the head group. They exchange dS through shared
memory, multiply it by K and add the product to a float32 dQ.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.arguments import SIZES, View
from ..common.visibility import (
    Batching,
    Sequence,
    Sizes,
    locate,
    on_edge,
    queries_of,
    restrict,
    seen_keys,
    tile_count,
    unmasked,
)
from . import pipelines, registers, tiles, transfers
from .compat import tma_add, tma_load
from .dq_sum import shuffle_columns
from .pipelines import K, Pipeline, Queue, buffer, buffers
from .tiles import ROWS, Call, Run
from .transfers import Array

Q, DOUT, STATS = (gl.constexpr(i) for i in range(3))  # the buffers of `Shared.rows`


class Shared(NamedTuple):
    queue: Queue
    kv: Pipeline  # K and V, each [keys, DIM]; one stage for each consumer
    rows: Pipeline  # q and dO, each [ROWS, DIM], and [1, 2 * ROWS] of each query's base-2 LSE and delta
    ds: Pipeline  # two buffers [keys, ROWS] a stage, one from each consumer
    staging: gl.shared_memory_descriptor  # [consumers, ROWS, 64], for dQ


class Work(NamedTuple):
    sequence: Sequence
    kv_head: gl.tensor
    head: gl.tensor  # the first query head
    first: gl.tensor  # the first key
    start: gl.tensor  # the first query
    blocks: gl.tensor  # tiles of queries
    steps: gl.tensor  # blocks times query heads
    forwards: gl.tensor  # whether the steps go from the first query to the last


@gluon.jit
def _parts(apart: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """The number of work items that share a head group. Each warpgroup works it out, as in `tiles.sizes_of`."""
    return gl.where(registers.here(apart) != 0, GROUP, 1)


@gluon.jit
def _item_count(call: Call, apart: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    sizes = tiles.sizes_of(call)
    return tile_count(call.batching, sizes, sizes.k_len, 1, 2 * ROWS) * sizes.heads * _parts(apart, GROUP)


@gluon.jit
def _work(call: Call, apart: gl.tensor, item: gl.tensor, GROUP: gl.constexpr) -> Work:
    sizes, parts = tiles.sizes_of(call, item), _parts(apart, GROUP)
    sequence, tile = locate(call.batching, sizes, item // (sizes.heads * parts), 1, 2 * ROWS, True)
    result_head, heads = item % (sizes.heads * parts), GROUP // parts
    first = sequence.k_begin + tile * 2 * ROWS
    start, stop = queries_of(sequence, first, 2 * ROWS)
    start = gl.where(start < stop, start & ~1, start)  # TMA reads the statistics from a multiple of 16 bytes
    blocks = (stop - start + ROWS - 1) // ROWS
    forwards = item // gl.num_programs(0) & 1 != 0
    return Work(sequence, result_head // parts, result_head * heads, first, start, blocks, blocks * heads, forwards)


@gluon.jit
def _queries(work: Work, step: gl.tensor, GROUP: gl.constexpr) -> Run:
    """The queries of one step.

    Blocks that start together walk back from the last query and so read the same rows at the same time. The next
    round's blocks end together instead, and walk forwards. The round goes by the item, not by the block that drew it,
    so that dK and dV are always summed in the same order.
    """
    step = gl.where(work.steps == work.blocks, step * GROUP, step)
    block, head = step // GROUP, step % GROUP
    block = gl.where(work.forwards, block, work.blocks - 1 - block)
    return Run(work.sequence.batch, work.head + head, work.start + block * ROWS)


@gluon.jit
def _load_keys(
    k: Array, v: Array, shared: Shared, call: Call, work: Work, done: gl.tensor, WHICH: gl.constexpr
) -> None:
    n = 2 * done + WHICH
    run = Run(work.sequence.batch, work.kv_head, work.first + WHICH * ROWS)
    stage, full = buffers(shared.kv, n), pipelines.acquire(shared.kv, n)
    transfers.load_only((k.descriptor, v.descriptor), (k.view, v.view), stage, run, full, call, work.sequence, True)


@gluon.jit
def _produce(
    q: Array,
    k: Array,
    v: Array,
    dout: Array,
    stats: tma.tensor_descriptor,
    shared: Shared,
    call: Call,
    apart: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    MORE: gl.constexpr = stats.block_type.nbytes
    item, done, n = registers.block_index(), 0, 0
    while item < _item_count(call, apart, GROUP):
        work = _work(call, apart, item, GROUP)
        _load_keys(k, v, shared, call, work, done, 0)
        for step in range(gl.maximum(work.steps, 1)):
            if step < work.steps:
                run = _queries(work, step, GROUP)
                full = pipelines.acquire(shared.rows, n + step)
                stage = buffer(shared.rows, n + step, Q), buffer(shared.rows, n + step, DOUT)
                descriptors, views = (q.descriptor, dout.descriptor), (q.view, dout.view)
                transfers.load_only(descriptors, views, stage, run, full, call, work.sequence, False, MORE)
                at = [tiles.batch_head(call, run, GROUP).to(gl.int32), 2 * run.first]
                tma_load(stats, at, full, buffer(shared.rows, n + step, STATS))
            if step == 0:  # the second consumer is the last to let go of its keys, and the first need not wait for it
                _load_keys(k, v, shared, call, work, done, 1)
        n += work.steps
        done += 1
        item = registers.uniform(pipelines.draw(shared.queue, done))  # as in `receive`
    registers.leave()


@gluon.jit
def _statistics(stats: gl.shared_memory_descriptor) -> tuple[gl.tensor, gl.tensor]:
    """The LSE and delta of the tile's columns."""
    column = tiles.columns_of(ROWS)
    lse, delta = gl.split(stats.load(gl.join(column, column).reshape([1, 2 * ROWS]).type.layout).reshape([ROWS, 2]))
    layout: gl.constexpr = column.type.layout
    return gl.convert_layout(lse, layout, True)[None, :], gl.convert_layout(delta, layout, True)[None, :]


@gluon.jit
def _add_dq(
    dq: tma.tensor_descriptor,
    shared: Shared,
    call: Call,
    work: Work,
    step: gl.tensor,
    n: gl.tensor,
    done: gl.tensor,
    GROUP: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    """Adds 64 columns of step `n`'s dQ, over the keys of both consumers. With head dim 64 they take turns."""
    SPLIT: gl.constexpr = shared.kv.buffers[K].shape[2] > 64
    COLUMN: gl.constexpr = 64 * WHICH if SPLIT else 0
    if SPLIT or n & 1 == WHICH:
        pipelines.wait(shared.ds, n)
        acc, done = tiles.zeros(64), registers.uniform(done)  # or K's addresses are kept across the steps
        for consumer in gl.static_range(2):
            ds = buffer(shared.ds, 2 * n + consumer).permute((1, 0))
            k = buffer(shared.kv, 2 * done + consumer, K).slice(COLUMN, 64, 1)
            acc = hopper.warpgroup_mma(ds, k, acc, use_acc=consumer > 0, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        pipelines.release(shared.ds, n)
        run = _queries(work, step, GROUP)
        if call.batching.cu_q is not None:  # a neighbour's rows have no weight, but a NaN key would still reach them
            own = work.sequence.queries
            if (run.first < own.begin) | (run.first + ROWS > own.end):
                row = run.first + tiles.rows_of(64)[:, None]
                acc = gl.where((row >= own.begin) & (row < own.end), acc, 0.0)
        transfers.stage(shared.staging.index(WHICH), shuffle_columns(acc))
        tma_add(dq, [run.batch, run.head, run.first, COLUMN], shared.staging.index(WHICH))


@gluon.jit
def _consume(
    dq: tma.tensor_descriptor,
    dk_view: View,
    dv_view: View,
    shared: Shared,
    call: Call,
    apart: gl.tensor,
    GROUP: gl.constexpr,
    WHICH: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    DIM: gl.constexpr = shared.kv.buffers[K].shape[2]
    item, done, n = registers.block_index(), 0, 0
    # dK and dV leave no registers for addresses or masks that are hoisted from the loops: hence no LICM, and `uniform`.
    while tl.condition(item < _item_count(call, apart, GROUP), disable_licm=True):
        work = _work(call, apart, item, GROUP)
        sequence, first = work.sequence, work.first + WHICH * ROWS
        begin, end = seen_keys(sequence)
        ragged = (first < begin) | (first + ROWS > end) | sequence.holes
        dk_tile, dv_tile = tiles.zeros(DIM), tiles.zeros(DIM)  # [keys, DIM]
        pipelines.wait(shared.kv, 2 * done + WHICH)
        for step in tl.range(work.steps, disable_licm=True):
            n = registers.uniform(n)
            token = _queries(work, step, GROUP).first
            pipelines.wait(shared.rows, n)
            own = registers.uniform(2 * done + WHICH)
            k, v = buffers(shared.kv, own)
            q, dout = buffer(shared.rows, n, Q), buffer(shared.rows, n, DOUT)
            scores = tiles.start_scores(k, q)
            products = tiles.start_scores(v, dout)
            x = hopper.warpgroup_mma_wait(1, deps=[scores])  # [keys, queries]
            if ragged | on_edge(sequence.queries, first, first + ROWS, token, ROWS):
                keys = first + registers.zero_from(n) + tiles.rows_of(ROWS)  # or the key mask is hoisted
                shown = unmasked(call.batching, call.sizes, sequence, keys, (keys >= begin) & (keys < end))
                x = restrict(x, sequence.queries, keys[:, None], token, tiles.columns_of(ROWS)[None, :], shown[:, None])
            p = gl.exp2(x * tiles.base2_scale(call) - _statistics(buffer(shared.rows, n, STATS))[0])
            if OVERLAP:
                dv_sum = hopper.warpgroup_mma(tiles.as_operand(p, q), dout, dv_tile, is_async=True)
            dp = hopper.warpgroup_mma_wait(1 if OVERLAP else 0, deps=[products])
            delta = _statistics(buffer(shared.rows, n, STATS))[1]
            if call.batching.cu_q is not None:  # the rows of a neighbour come with its delta, which may be NaN
                own_rows, column = sequence.queries, tiles.columns_of(ROWS)[None, :]
                if (token < own_rows.begin) | (token + ROWS > own_rows.end):
                    mine = token + (column & 6)  # the other bits are constants, as in `restrict`
                    inside = (column & ~6 >= own_rows.begin - mine) & (column & ~6 < own_rows.end - mine)
                    delta = gl.where(inside, delta, 0.0)
            ds = (p * (dp - delta)).to(q.dtype)
            if not OVERLAP:
                dv_sum = hopper.warpgroup_mma(tiles.as_operand(p, q), dout, dv_tile, is_async=True)
            dk_sum = hopper.warpgroup_mma(tiles.as_operand(ds, q), q, dk_tile, is_async=True)
            full = pipelines.acquire(shared.ds, n)
            buffer(shared.ds, 2 * n + WHICH).store(ds)
            hopper.fence_async_shared()
            pipelines.arrive(full)
            dv_tile, dk_tile = hopper.warpgroup_mma_wait(0, deps=[dv_sum, dk_sum])
            pipelines.release(shared.rows, n)
            if step > 0:  # a step late, so that neither consumer waits for the other
                _add_dq(dq, shared, call, work, step - 1, n - 1, done, GROUP, WHICH)
            n += 1
        if work.blocks > 0:
            _add_dq(dq, shared, call, work, work.steps - 1, n - 1, done, GROUP, WHICH)
        pipelines.wait(shared.kv, 2 * done + 1 - WHICH)
        pipelines.release(shared.kv, 2 * done + 1 - WHICH)
        pipelines.release(shared.kv, 2 * done + WHICH)
        run = Run(sequence.batch, work.head // (GROUP // _parts(apart, GROUP)), first)
        transfers.store_directly(dv_view, dv_tile, run, sequence.k_end)
        transfers.store_directly(dk_view, dk_tile * call.scale, run, sequence.k_end)
        done += 1
        item = pipelines.receive(shared.queue, done)
    registers.leave()


@gluon.jit(do_not_specialize=[*SIZES, "apart"])
def full_backward(
    q_descriptor: tma.tensor_descriptor,
    k_descriptor: tma.tensor_descriptor,
    v_descriptor: tma.tensor_descriptor,
    dout_descriptor: tma.tensor_descriptor,
    dq_descriptor: tma.tensor_descriptor,
    stats: tma.tensor_descriptor,
    q_view: View,
    k_view: View,
    v_view: View,
    dout_view: View,
    dk_view: View,
    dv_view: View,
    counter: gl.tensor,
    batching: Batching,
    scale: gl.tensor,
    batch: gl.tensor,
    heads: gl.tensor,
    q_len: gl.tensor,
    k_len: gl.tensor,
    lo: gl.tensor,
    hi: gl.tensor,
    GROUP: gl.constexpr,
    apart: gl.tensor,
    STAGES: gl.constexpr,
    DS_STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """If `apart` is 1, each query head is a work item of its own, and dk and dv have as many heads as q."""
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), scale)
    q, k, v = Array(q_descriptor, q_view), Array(k_descriptor, k_view), Array(v_descriptor, v_view)
    dout = Array(dout_descriptor, dout_view)
    gl.static_assert(DS_STAGES >= 2, "dQ runs a step behind dS")
    ds = gl.allocate_shared_memory(q_descriptor.dtype, [2 * DS_STAGES, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
    staging = tiles.new_tiles(dq_descriptor, 2)
    kv = tiles.new_tiles(k_descriptor, 2), tiles.new_tiles(v_descriptor, 2)
    rows: gl.tuple = tiles.new_tiles(q_descriptor, STAGES), tiles.new_tiles(dout_descriptor, STAGES)
    rows += (gl.allocate_shared_memory(gl.float32, [STAGES, 1, 2 * ROWS], stats.layout),)
    shared = Shared(
        pipelines.new_queue(counter, 2),
        pipelines.new(2, 1, 2, kv),
        pipelines.new(STAGES, 1, 2, rows),
        pipelines.new(DS_STAGES, 2, k_descriptor.block_shape[3] // 64, (ds,)),
        staging,
    )
    gl.warp_specialize(
        [
            (
                _consume,
                (dq_descriptor, dk_view, dv_view, shared, call, apart, GROUP, 0, OVERLAP),
            ),
            (
                _consume,
                (dq_descriptor, dk_view, dv_view, shared, call, apart, GROUP, 1, OVERLAP),
            ),
            (_produce, (q, k, v, dout, stats, shared, call, apart, GROUP)),
        ],
        [4, 4],
        [240, 24] if OVERLAP else [232, 40],
    )
