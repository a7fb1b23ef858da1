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
from ..common.softmax import HIDDEN, HUGE, at_most_one
from ..common.visibility import (
    Batching,
    Sequence,
    Sizes,
    on_edge,
    queries_of,
    seen_keys,
    unmasked,
)
from . import backward_order, masks, pipelines, registers, tiles, transfers, work_queue
from .backward_order import KEYS
from .compat import tma_add, tma_load
from .dq_sum import shuffle_columns
from .pipelines import K, Pipeline, buffer, buffers
from .tiles import ROWS, Call, TileOrigin
from .transfers import GlobalTensor
from .work_queue import Queue

Q, DOUT, STATS = (gl.constexpr(i) for i in range(3))  # the buffers of `Shared.rows`


class Shared(NamedTuple):
    queue: Queue
    kv: Pipeline  # K and V, each [keys, DIM]; one stage for each consumer
    rows: Pipeline  # q and dO, each [ROWS, DIM], and [1, 2 * ROWS] of each query's base-2 LSE and delta
    ds: Pipeline  # two buffers [keys, ROWS] a stage, one from each consumer
    staging: gl.shared_memory_descriptor  # [consumers, ROWS, 64], for dQ


class Work(NamedTuple):
    """A step is 64 queries of one head. Steps go in two nested loops, over those tiles and over the heads."""

    kv_head: gl.tensor
    result_head: gl.tensor  # in dk and dv
    head: gl.tensor  # the first query head
    first: gl.tensor  # the first key
    start: gl.tensor  # the first query of the first step
    stride: gl.tensor  # from one tile of queries to the next
    heads_outside: gl.tensor  # whether the outer loop is the one over the heads
    inner: gl.tensor  # the inner loop's length
    steps: gl.tensor


class Step(NamedTuple):
    outer: gl.tensor
    inner: gl.tensor


@gluon.jit
def _result_heads(call: Call, apart: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    return tiles.sizes_of(call).heads * gl.where(apart != 0, GROUP, 1)


@gluon.jit
def _work(call: Call, apart: gl.tensor, number: gl.tensor, GROUP: gl.constexpr) -> tuple[Sequence, Work]:
    item = backward_order.item(call, number, _result_heads(call, apart, GROUP), apart != 0)
    sequence, first = item.sequence, item.sequence.k_begin + item.tile * KEYS
    start, stop = queries_of(sequence, first, KEYS)
    start = gl.where(start < stop, start & ~1, start)  # TMA reads the statistics from a multiple of 16 bytes
    count, heads = gl.cdiv(stop - start, ROWS), gl.where(apart != 0, 1, GROUP)
    start, stride = gl.where(item.forwards, start, start + (count - 1) * ROWS), gl.where(item.forwards, ROWS, -ROWS)
    head, inner = item.head * heads, gl.where(item.heads_outside, count, heads)
    work = Work(head // GROUP, item.head, head, first, start, stride, item.heads_outside, inner, count * heads)
    return sequence, work


@gluon.jit
def _queries(sequence: Sequence, work: Work, step: Step) -> TileOrigin:
    outside = work.heads_outside != 0
    head, tile = gl.where(outside, step.outer, step.inner), gl.where(outside, step.inner, step.outer)
    return TileOrigin(sequence.batch, work.head + head, work.start + tile * work.stride)


@gluon.jit
def _next(work: Work, step: Step) -> Step:
    wraps = step.inner + 1 == work.inner
    return Step(step.outer + wraps.to(gl.int32), gl.where(wraps, 0, step.inner + 1))


@gluon.jit
def _load_keys(
    k: GlobalTensor,
    v: GlobalTensor,
    shared: Shared,
    call: Call,
    sequence: Sequence,
    work: Work,
    done: gl.tensor,
    WHICH: gl.constexpr,
) -> None:
    n = 2 * done + WHICH
    origin = TileOrigin(sequence.batch, work.kv_head, work.first + WHICH * ROWS)
    stage, full = buffers(shared.kv, n), pipelines.acquire(shared.kv, n)
    transfers.load_only((k.descriptor, v.descriptor), (k.view, v.view), stage, origin, full, call, sequence, True)


@gluon.jit
def _produce(
    q: GlobalTensor,
    k: GlobalTensor,
    v: GlobalTensor,
    dout: GlobalTensor,
    stats: tma.tensor_descriptor,
    shared: Shared,
    call: Call,
    apart: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    MORE: gl.constexpr = stats.block_type.nbytes
    item, done, n = registers.block_index(), 0, 0
    while item < work_queue.item_count(call, _result_heads(call, apart, GROUP), KEYS, True):
        sequence, work = _work(call, apart, item, GROUP)
        if work.first < sequence.k_end:
            work_queue.post(shared.queue, done, sequence, work)
            _load_keys(k, v, shared, call, sequence, work, done, 0)
            step = Step(gl.to_tensor(0), gl.to_tensor(0))
            for i in range(gl.maximum(work.steps, 1)):
                if i < work.steps:
                    origin = _queries(sequence, work, step)
                    full = pipelines.acquire(shared.rows, n + i)
                    stage = buffer(shared.rows, n + i, Q), buffer(shared.rows, n + i, DOUT)
                    descriptors, views = (q.descriptor, dout.descriptor), (q.view, dout.view)
                    transfers.load_only(descriptors, views, stage, origin, full, call, sequence, False, MORE)
                    at = [tiles.batch_head(call, origin, GROUP).to(gl.int32), 2 * origin.first]
                    tma_load(stats, at, full, buffer(shared.rows, n + i, STATS))
                if i == 0:  # the second consumer is the last to let go of its keys, and the first need not wait for it
                    _load_keys(k, v, shared, call, sequence, work, done, 1)
                step = _next(work, step)
            n += work.steps
            done += 1
        item = work_queue.draw(shared.queue)
    work_queue.close(shared.queue, done)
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
    sequence: Sequence,
    origin: TileOrigin,
    n: gl.tensor,
    done: gl.tensor,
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
        if call.batching.cu_q is not None:  # a neighbour's rows have no weight, but a NaN key would still reach them
            own = sequence.queries
            if (origin.first < own.begin) | (origin.first + ROWS > own.end):
                row = origin.first + tiles.rows_of(64)[:, None]
                acc = gl.where((row >= own.begin) & (row < own.end), acc, 0.0)
        transfers.stage(shared.staging.index(WHICH), shuffle_columns(acc))
        tma_add(dq, [origin.batch, origin.head, origin.first, COLUMN], shared.staging.index(WHICH))


@gluon.jit
def _consume(
    dq: tma.tensor_descriptor,
    dk_view: View,
    dv_view: View,
    shared: Shared,
    call: Call,
    WHICH: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    DIM: gl.constexpr = shared.kv.buffers[K].shape[2]
    done, n = 0, 0
    huge = registers.uniform(gl.load(shared.queue.counter + 1)) != 0  # from `row_statistics`
    # dK and dV leave no registers for addresses or masks that are hoisted from the loops: hence no LICM, and `uniform`.
    while tl.condition(work_queue.reaches(shared.queue, done), disable_licm=True):
        sequence, f = work_queue.receive(shared.queue, done, call, 9)
        work = Work(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8])
        first, step = work.first + WHICH * ROWS, Step(gl.to_tensor(0), gl.to_tensor(0))
        previous = _queries(sequence, work, step)
        begin, end = seen_keys(sequence)
        ragged = (first < begin) | (first + ROWS > end) | sequence.holes
        dk_tile, dv_tile = tiles.zeros(DIM), tiles.zeros(DIM)  # [keys, DIM]
        pipelines.wait(shared.kv, 2 * done + WHICH)
        for i in tl.range(work.steps, disable_licm=True):
            n = registers.uniform(n)
            origin = _queries(sequence, work, step)
            token = origin.first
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
                x = masks.select(
                    gl.where(shown[:, None], masks.of_band(sequence.queries, keys, token, ROWS), 0), x, HIDDEN
                )
            p = gl.exp2(x * tiles.base2_scale(call) - _statistics(buffer(shared.rows, n, STATS))[0])
            if huge:  # the other rows keep their bits
                p = gl.where(gl.abs(_statistics(buffer(shared.rows, n, STATS))[0]) >= HUGE, at_most_one(p), p)
            if OVERLAP:
                dv_sum = hopper.warpgroup_mma(tiles.as_operand(p, q), dout, dv_tile, is_async=True)
            dp = hopper.warpgroup_mma_wait(1 if OVERLAP else 0, deps=[products])
            delta = _statistics(buffer(shared.rows, n, STATS))[1]
            if call.batching.cu_q is not None:  # the rows of a neighbour come with its delta, which may be NaN
                own_rows = sequence.queries
                if (token < own_rows.begin) | (token + ROWS > own_rows.end):
                    delta = masks.select(masks.between(own_rows.begin - token, own_rows.end - token, ROWS), delta, 0.0)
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
            if i > 0:  # a step late, so that neither consumer waits for the other
                _add_dq(dq, shared, call, sequence, previous, n - 1, done, WHICH)
            n, step, previous = n + 1, _next(work, step), origin
        if work.steps > 0:
            _add_dq(dq, shared, call, sequence, previous, n - 1, done, WHICH)
        pipelines.wait(shared.kv, 2 * done + 1 - WHICH)
        pipelines.release(shared.kv, 2 * done + 1 - WHICH)
        pipelines.release(shared.kv, 2 * done + WHICH)
        result = TileOrigin(sequence.batch, work.result_head, first)
        transfers.store_directly(dv_view, dv_tile, result, sequence.k_end)
        transfers.store_directly(dk_view, dk_tile * call.scale, result, sequence.k_end)
        done += 1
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
    q, k, v = GlobalTensor(q_descriptor, q_view), GlobalTensor(k_descriptor, k_view), GlobalTensor(v_descriptor, v_view)
    dout = GlobalTensor(dout_descriptor, dout_view)
    gl.static_assert(DS_STAGES >= 2, "dQ runs a step behind dS")
    ds = gl.allocate_shared_memory(q_descriptor.dtype, [2 * DS_STAGES, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
    staging = tiles.new_tiles(dq_descriptor, 2)
    kv = tiles.new_tiles(k_descriptor, 2), tiles.new_tiles(v_descriptor, 2)
    rows: gl.tuple = tiles.new_tiles(q_descriptor, STAGES), tiles.new_tiles(dout_descriptor, STAGES)
    rows += (gl.allocate_shared_memory(gl.float32, [STAGES, 1, 2 * ROWS], stats.layout),)
    shared = Shared(
        work_queue.new(counter, 2),
        pipelines.new(2, 1, 2, kv),
        pipelines.new(STAGES, 1, 2, rows),
        pipelines.new(DS_STAGES, 2, k_descriptor.block_shape[3] // 64, (ds,)),
        staging,
    )
    gl.warp_specialize(
        [
            (_consume, (dq_descriptor, dk_view, dv_view, shared, call, 0, OVERLAP)),
            (_consume, (dq_descriptor, dk_view, dv_view, shared, call, 1, OVERLAP)),
            (_produce, (q, k, v, dout, stats, shared, call, apart, GROUP)),
        ],
        [4, 4],
        [240, 24] if OVERLAP else [232, 40],
    )
