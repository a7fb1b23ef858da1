"""The forward kernel for any window: persistent, with a producer and two or three consumers of 64 queries each.

A consumer takes the softmax of one tile of scores while the tensor cores multiply the previous one by V.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common import chunks
from ..common.arguments import SIZES, View
from ..common.softmax import NO_MAX, load_sinks
from ..common.visibility import Batching, Sequence, Sizes, locate, poisoned, reach, tile_count
from . import exponents, masks, pages, pipelines, registers, tiles, transfers, work_queue
from .compat import SHARES_OPERANDS
from .pipelines import Pipeline, buffer, buffers
from .tiles import ROWS, Call, TileOrigin
from .transfers import GlobalTensor
from .work_queue import Queue

LAST_ROUNDS = gl.constexpr(8)  # items for each block in the sequences that go together


class Shared(NamedTuple):
    queue: Queue
    q: Pipeline  # [ROWS, DIM]; the consumers take turns
    k: Pipeline  # [KEYS, DIM]
    v: Pipeline  # [KEYS, DIM]
    staging: gl.shared_memory_descriptor  # [CONSUMERS, ROWS, DIM]


class Work(NamedTuple):
    head: gl.tensor
    begin: gl.tensor  # the first query; in a sequence's first tile, it may lie before the sequence
    start: gl.tensor  # the first key
    steps: gl.tensor  # tiles of keys; at least 1
    slot: gl.tensor  # on a cache, as in `chunks.Chunk`


@gluon.jit
def _work(
    call: Call, item: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, KEYS: gl.constexpr
) -> tuple[Sequence, Work]:
    """One sequence at a time, so that its K and V stay in L2, and within it the longest rows first.

    The last sequences of a dense batch go together, so that there are enough short items to even out the long ones.
    """
    sizes = tiles.sizes_of(call)
    heads = sizes.heads * GROUP
    index = tile_count(call.batching, sizes, sizes.q_len, 1, TILE) - 1 - item // heads
    if call.batching.cu_q is None:
        count = gl.cdiv(sizes.q_len, TILE)
        together = gl.minimum(gl.cdiv(LAST_ROUNDS * gl.num_programs(0), heads * count), sizes.batch)
        if index < together * count:
            index = index % together * count + index // together
    sequence, tile = locate(call.batching, sizes, index, 1, TILE, False)
    queries = sequence.queries
    # Consumers without queries go in the sequence's first tile, which has the fewest keys.
    idle = TILE // ROWS - 1 - (queries.end - queries.begin + TILE - 1) % TILE // ROWS
    slot = gl.to_tensor(0)
    if call.batching.chunks is not None:
        slot = chunks.read(call.batching.chunks, index).slot
        idle = gl.where(slot < 0, idle, 0)  # the merge takes tiles as they are listed
    begin = queries.begin + tile * TILE - idle * ROWS
    start, stop = reach(sequence.keys, gl.maximum(begin, queries.begin), gl.minimum(begin + TILE, queries.end))
    return sequence, Work(item % heads, begin, start, gl.maximum(gl.cdiv(stop - start, KEYS), 1), slot)


@gluon.jit
def _load_keys(
    k: GlobalTensor,
    v: GlobalTensor,
    shared: Shared,
    call: Call,
    sequence: Sequence,
    work: Work,
    n: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """K runs one tile ahead of V, as the consumers use them. Returns the block's next item."""
    KEYS: gl.constexpr = shared.k.buffers[0].shape[1]
    item = 0
    for step in range(work.steps + 1):
        if step < work.steps:  # NaN in a hidden key's K does not survive the mask
            keys = TileOrigin(sequence.batch, work.head // GROUP, work.start + step * KEYS)
            if call.batching.table is None:
                transfers.load(
                    (k.descriptor,), buffers(shared.k, n + step), keys, pipelines.acquire(shared.k, n + step)
                )
            else:
                pages.load((k.view,), shared.k, n + step, keys, call, sequence)
        else:  # while the last V waits for its stage
            item = work_queue.draw(shared.queue)
        if step > 0:
            keys = TileOrigin(sequence.batch, work.head // GROUP, work.start + (step - 1) * KEYS)
            if call.batching.table is None:
                full, stage = pipelines.acquire(shared.v, n + step - 1), buffers(shared.v, n + step - 1)
                transfers.load_only((v.descriptor,), (v.view,), stage, keys, full, call, sequence, True)
            else:
                pages.load((v.view,), shared.v, n + step - 1, keys, call, sequence)
    return item


@gluon.jit
def _produce(
    q: tma.tensor_descriptor, k: GlobalTensor, v: GlobalTensor, shared: Shared, call: Call, GROUP: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = shared.staging.shape[0]
    item, done, n = registers.block_index(), 0, 0
    while item < work_queue.item_count(call, tiles.sizes_of(call).heads * GROUP, CONSUMERS * ROWS, False):
        sequence, work = _work(call, item, GROUP, CONSUMERS * ROWS, shared.k.buffers[0].shape[1])
        if work.begin < sequence.queries.end:
            fields = work.head, work.begin, work.start, work.steps
            work_queue.post(shared.queue, done, sequence, fields if call.batching.chunks is None else work)
            for which in gl.static_range(CONSUMERS):
                full = pipelines.acquire(shared.q, CONSUMERS * done + which)
                origin = TileOrigin(tiles.q_batch(call, sequence), work.head, work.begin + which * ROWS)
                transfers.load((q,), buffers(shared.q, CONSUMERS * done + which), origin, full)
            item = _load_keys(k, v, shared, call, sequence, work, n, GROUP)
            n += work.steps
            done += 1
        else:
            item = work_queue.draw(shared.queue)
    work_queue.close(shared.queue, done)
    pages.drain(call)
    registers.leave()


@gluon.jit
def _softmax(x: gl.tensor, row_max: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    row_max = gl.maximum(row_max, gl.max(x, 1) * scale)
    return exponents.weights(x, scale, row_max), row_max


@gluon.jit
def _turn(INSTRUCTION: gl.constexpr, WHICH: gl.constexpr, TURNS: gl.constexpr) -> None:
    """Named barriers from 13 up make the consumers start their matmuls in turn, so that their softmaxes alternate."""
    if TURNS:
        gl.inline_asm_elementwise(_barrier(INSTRUCTION, WHICH), "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _barrier(instruction: str, which: int) -> str:
    return f"bar.{instruction} {13 + which}, 256; mov.b32 $0, 0;"


@gluon.jit
def _consume(
    results: gl.tuple,
    shared: Shared,
    call: Call,
    GROUP: gl.constexpr,
    WHICH: gl.constexpr,
    TURNS: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.k.buffers[0].shape[1]
    DIM: gl.constexpr = shared.k.buffers[0].shape[2]
    CONSUMERS: gl.constexpr = shared.staging.shape[0]
    out, lse, sinks = results[0], results[1], results[2]
    scale = tiles.base2_scale(call)
    done, n = 0, 0
    _turn("arrive", 0, TURNS and WHICH == CONSUMERS - 1)
    while work_queue.reaches(shared.queue, done):
        sequence, fields = work_queue.receive(shared.queue, done, call, 5)
        work = Work(fields[0], fields[1], fields[2], fields[3], fields[4])
        origin = TileOrigin(tiles.q_batch(call, sequence), work.head, work.begin + WHICH * ROWS)
        end = gl.where(origin.first < sequence.queries.begin, origin.first, sequence.queries.end)
        sink = poisoned(load_sinks(sinks, work.head), call.batching, sequence)
        pipelines.wait(shared.q, CONSUMERS * done + WHICH)
        if Q_IN_REGISTERS:
            q = buffer(shared.q, CONSUMERS * done + WHICH).load(tiles.operand(KEYS))
            pipelines.release(shared.q, CONSUMERS * done + WHICH)
        else:
            q = buffer(shared.q, CONSUMERS * done + WHICH)
        pipelines.wait(shared.k, n)
        pages.landed(call)
        x = hopper.warpgroup_mma_wait(0, deps=[tiles.start_scores(q, buffer(shared.k, n))])  # [ROWS, KEYS]
        pipelines.release(shared.k, n)
        x = masks.apply(x, call, sequence, origin.first, work.start)
        x, row_max = _softmax(x, gl.full([ROWS], NO_MAX, gl.float32, gl.SliceLayout(1, x.type.layout)), scale)
        row_sum = gl.sum(x, 1)  # [ROWS]
        p = tiles.as_operand(x, shared.v.buffers[0])
        acc = tiles.zeros(DIM)  # [ROWS, DIM]
        rescale = gl.zeros_like(row_sum)
        for step in range(1, work.steps):
            pipelines.wait(shared.k, n + 1)
            pages.landed(call)
            _turn("sync", WHICH, TURNS)
            scores = tiles.start_scores(q, buffer(shared.k, n + 1))
            acc = tiles.scale_rows(acc, rescale)
            pipelines.wait(shared.v, n)
            pages.landed(call)
            product = hopper.warpgroup_mma(p, buffer(shared.v, n), acc, is_async=True)
            _turn("arrive", (WHICH + 1) % CONSUMERS, TURNS)
            x = hopper.warpgroup_mma_wait(1, deps=[scores])
            pipelines.release(shared.k, n + 1)
            x = masks.apply(x, call, sequence, origin.first, work.start + step * KEYS)
            x, new_max = _softmax(x, row_max, scale)
            rescale = gl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + gl.sum(x, 1)
            if OVERLAP:
                pipelines.hold(shared.v, n)
            acc, x = hopper.warpgroup_mma_wait(0, deps=[product, x])
            pipelines.release(shared.v, n)
            p = tiles.as_operand(x, shared.v.buffers[0])
            n += 1
        if not Q_IN_REGISTERS:
            pipelines.release(shared.q, CONSUMERS * done + WHICH)
        pipelines.wait(shared.v, n)
        pages.landed(call)
        acc = hopper.warpgroup_mma(p, buffer(shared.v, n), tiles.scale_rows(acc, rescale))
        pipelines.release(shared.v, n)
        n += 1
        staging = shared.staging.index(WHICH + registers.zero_from(n))  # or its addresses are held through the loop
        if call.batching.chunks is not None and work.slot >= 0:
            first = ((work.slot * registers.here(call.sizes.heads) * GROUP + origin.head) * CONSUMERS + WHICH) * ROWS
            transfers.store_partial(results[3], first, end - origin.first, acc, row_max, row_sum)
        else:
            transfers.store_results(out, lse, staging, acc, row_max, row_sum, sink, call, origin, end, GROUP)
        done += 1
    _turn("sync", 0, TURNS and WHICH == 0)
    registers.leave()


@gluon.jit(do_not_specialize=SIZES)
def full_forward(
    q_descriptor: tma.tensor_descriptor,
    k_descriptor: tma.tensor_descriptor,
    v_descriptor: tma.tensor_descriptor,
    out_descriptor: tma.tensor_descriptor,
    v_view: View,
    out_view: View,
    lse: gl.tensor,
    sinks: gl.tensor,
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
    STAGES: gl.constexpr,
    CONSUMERS: gl.constexpr,
    TURNS: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
    k_view: gl.tuple = None,  # a `View`, for pages
    partials: gl.tensor = None,  # on a cache, for the parts of a tile that `chunks.py` has cut
) -> None:
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), scale)
    q, v = q_descriptor, GlobalTensor(v_descriptor, v_view)
    results = GlobalTensor(out_descriptor, out_view), lse, sinks, partials
    k = GlobalTensor(k_descriptor, v_view if k_view is None else k_view)
    WRITERS: gl.constexpr = pages.writers(batching.PAGE)
    LOADED: gl.constexpr = Q_IN_REGISTERS and SHARES_OPERANDS
    Q_STAGES: gl.constexpr = CONSUMERS if LOADED else 2 * CONSUMERS
    shared = Shared(
        work_queue.new(counter if batching.chunks is None else batching.chunks + 1, CONSUMERS),
        pipelines.new(Q_STAGES, 1, 1, (tiles.new_tiles(q, Q_STAGES),)),
        pipelines.new(STAGES, WRITERS, CONSUMERS, (tiles.new_tiles(k_descriptor, STAGES),)),
        pipelines.new(STAGES, WRITERS, CONSUMERS, (tiles.new_tiles(k_descriptor, STAGES),)),
        tiles.new_tiles(q, CONSUMERS),
    )
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (results, shared, call, GROUP, 0, TURNS, LOADED, OVERLAP)),
                (_consume, (results, shared, call, GROUP, 1, TURNS, LOADED, OVERLAP)),
                (_produce, (q, k, v, shared, call, GROUP)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (results, shared, call, GROUP, 0, TURNS, LOADED, OVERLAP)),
                (_consume, (results, shared, call, GROUP, 1, TURNS, LOADED, OVERLAP)),
                (_consume, (results, shared, call, GROUP, 2, TURNS, LOADED, OVERLAP)),
                (_produce, (q, k, v, shared, call, GROUP)),
            ],
            [4, 4, 4],
            [160, 160, 32],
        )
