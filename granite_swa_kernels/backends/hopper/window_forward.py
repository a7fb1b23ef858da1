"""The forward kernel for windows of up to 128 keys.

64 queries see at most three tiles of 64 keys. Each block slides along a range of query tiles with those three in
shared memory, loading one new tile for each 64 tokens. Its two consumer warpgroups take the group's heads in
turn. Rows are whole, so the softmax needs no rescaling.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.arguments import SIZES, View
from ..common.softmax import NO_MAX, load_sinks
from ..common.visibility import Batching, Sequence, Sizes, locate, poisoned, tile_count
from . import exponents, pages, pipelines, ranges, registers, tiles, transfers, triangles
from .pipelines import K, Pipeline, V, buffer, buffers, slot
from .tiles import ROWS, Call, TileOrigin
from .transfers import GlobalTensor


class Shared(NamedTuple):
    q: Pipeline  # [ROWS, DIM]; the consumers take turns
    kv: Pipeline  # K and V, each [ROWS, DIM]
    staging: gl.shared_memory_descriptor  # [consumers, ROWS, DIM]


class QTile(NamedTuple):
    """64 tokens of one key head."""

    sequence: Sequence
    kv_head: gl.tensor
    begin: gl.tensor  # the first query
    start: gl.tensor  # the first key of the three tiles
    heads_begin: gl.tensor  # the query heads that are this block's
    heads_end: gl.tensor
    missing: gl.tensor  # how many of the three tiles lie before the sequence's keys, and are not loaded; at most 2
    fresh: gl.tensor  # how many of the others the q tile before did not have


@gluon.jit
def _q_tile(
    call: Call, index: gl.tensor, first: gl.tensor, last: gl.tensor, loaded: gl.tensor, GROUP: gl.constexpr
) -> QTile:
    sizes = tiles.sizes_of(call)
    count = tile_count(call.batching, sizes, sizes.q_len, 1, ROWS)
    kv_head = index // count
    sequence, tile = locate(call.batching, sizes, index % count, 1, ROWS, False)
    begin = sequence.queries.begin + tile * ROWS
    idle = begin >= sequence.queries.end
    heads_begin = kv_head * GROUP + gl.maximum(first - index * GROUP, 0)
    heads_end = gl.where(idle, heads_begin, kv_head * GROUP + gl.minimum(last - index * GROUP, GROUP))
    start = triangles.first_key(sequence.keys.hi, begin)
    missing = gl.minimum(gl.maximum(sequence.keys.begin - start, 0) // ROWS, 2)
    fresh = gl.where((tile == 0) | (loaded == 0), 3 - missing, 1)  # bad cu_seqlens may skip the first tile
    return QTile(sequence, kv_head, begin, start, heads_begin, heads_end, missing, gl.where(idle, 0, fresh))


@gluon.jit
def _produce(
    q: tma.tensor_descriptor,
    k: GlobalTensor,
    v: GlobalTensor,
    shared: Shared,
    call: Call,
    own: gl.tuple,
    GROUP: gl.constexpr,
) -> None:
    first, last = own
    n, loaded = 0, 0
    for index in range(first // GROUP, (last + GROUP - 1) // GROUP):
        q_tile = _q_tile(call, index, first, last, loaded, GROUP)
        for tile in range(3 - q_tile.fresh, 3):
            keys = TileOrigin(q_tile.sequence.batch, q_tile.kv_head, q_tile.start + tile * ROWS)
            if call.batching.table is None:
                full, stage = pipelines.acquire(shared.kv, loaded), buffers(shared.kv, loaded)
                descriptors = k.descriptor, v.descriptor
                transfers.load_only(descriptors, (k.view, v.view), stage, keys, full, call, q_tile.sequence, True)
            else:
                pages.load((k.view, v.view), shared.kv, loaded, keys, call, q_tile.sequence)
            loaded += 1
        for head in range(q_tile.heads_begin, q_tile.heads_end):
            origin = TileOrigin(tiles.q_batch(call, q_tile.sequence), head, q_tile.begin)
            transfers.load((q,), buffers(shared.q, n), origin, pipelines.acquire(shared.q, n))
            n += 1
    pages.drain(call)
    registers.leave()


@gluon.jit
def _scores(q: gl.tensor, k: gl.shared_memory_descriptor, held: gl.tuple) -> gl.tuple:
    """The overlaid tile and the middle one, each `[ROWS, ROWS]`."""
    x: gl.tuple = ()
    for tile in gl.static_range(3):
        x += (tiles.start_scores(q, slot(k, held[tile])),)
    x = hopper.warpgroup_mma_wait(0, deps=x)
    return triangles.overlay(x[0], x[2], tiles.rows_of(ROWS)), x[1]


@gluon.jit
def _combine(p: gl.tuple, v: gl.shared_memory_descriptor, held: gl.tuple) -> gl.tensor:
    """The sum of the three tiles' rows, by these overlaid weights: `[ROWS, DIM]`."""
    middle = tiles.as_operand(p[1], v)
    acc = hopper.warpgroup_mma(middle, slot(v, held[1]), tiles.zeros(v.shape[2]), use_acc=False, is_async=True)
    ends = triangles.separate(p[0].to(v.dtype), tiles.rows_of(ROWS))
    for end in gl.static_range(2):
        acc = hopper.warpgroup_mma(tiles.as_operand(ends[end], v), slot(v, held[2 * end]), acc, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[acc])


@gluon.jit
def _attend(
    results: gl.tuple,
    shared: Shared,
    call: Call,
    sequence: Sequence,
    origin: TileOrigin,
    n: gl.tensor,
    held: gl.tuple,
    GROUP: gl.constexpr,
) -> None:
    out, lse, sinks = results
    sink = poisoned(load_sinks(sinks, origin.head), call.batching, sequence)
    pipelines.wait(shared.q, n)
    pages.landed(call)
    q = buffer(shared.q, n).load(tiles.operand(ROWS))  # [ROWS, DIM]
    pipelines.release(shared.q, n)
    x = _scores(q, shared.kv.buffers[K], held)
    if triangles.needs_mask(sequence, origin.first, ROWS):
        x = triangles.apply_mask(x, call, sequence, origin.first, tiles.rows_of(ROWS))
    scale = tiles.base2_scale(call)
    row_max = gl.maximum(gl.max(gl.maximum(x[0], x[1]), 1) * scale, NO_MAX)  # [ROWS]
    p = tiles.split((exponents.weights(tiles.join(x), scale, row_max),), 2)
    row_sum = gl.sum(p[0] + p[1], 1)
    acc = _combine(p, shared.kv.buffers[V], held)
    transfers.store_results(
        out, lse, slot(shared.staging, n), acc, row_max, row_sum, sink, call, origin, sequence.queries.end, GROUP
    )


@gluon.jit
def _consume(
    results: gl.tuple, shared: Shared, call: Call, own: gl.tuple, GROUP: gl.constexpr, WHICH: gl.constexpr
) -> None:
    first, last = own
    n, loaded = 0, 0
    for index in range(first // GROUP, (last + GROUP - 1) // GROUP):
        q_tile = _q_tile(call, index, first, last, loaded, GROUP)
        loaded = pipelines.slide(shared.kv, loaded, q_tile.fresh, 3)
        for head in range(q_tile.heads_begin + ((n ^ WHICH) & 1), q_tile.heads_end, 2):
            # The heads share their masks and row tests, but there are no registers to keep them in.
            origin = TileOrigin(tiles.q_batch(call, q_tile.sequence), head, registers.uniform(q_tile.begin))
            turn, oldest = registers.uniform(n + head - q_tile.heads_begin), registers.uniform(loaded - 3)
            # A missing tile has no weight, so the next stands in for it. Its own stage may hold another sequence's NaN.
            missing = registers.uniform(q_tile.missing)
            held = oldest + missing, oldest + gl.maximum(missing, 1), oldest + 2
            _attend(results, shared, call, q_tile.sequence, origin, turn, held, GROUP)
        n += q_tile.heads_end - q_tile.heads_begin
    registers.leave()


@gluon.jit(do_not_specialize=[*SIZES, "count_blocks"])
def window_forward(
    q_descriptor: tma.tensor_descriptor,
    k_descriptor: tma.tensor_descriptor,
    v_descriptor: tma.tensor_descriptor,
    out_descriptor: tma.tensor_descriptor,
    k_view: View,
    v_view: View,
    out_view: View,
    lse: gl.tensor,
    sinks: gl.tensor,
    arrivals: gl.tensor,
    count_blocks: gl.tensor,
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
    KEY_STAGES: gl.constexpr,
) -> None:
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), scale)
    q, k, v = q_descriptor, GlobalTensor(k_descriptor, k_view), GlobalTensor(v_descriptor, v_view)
    results = GlobalTensor(out_descriptor, out_view), lse, sinks
    gl.static_assert(STAGES % 2 == 0, "a stage must always go to the same consumer, which waits only for its own")
    gl.static_assert(KEY_STAGES >= 3, "three tiles are in use at once")
    WRITERS: gl.constexpr = pages.writers(batching.PAGE)
    shared = Shared(
        pipelines.new(STAGES, 1, 1, (tiles.new_tiles(q, STAGES),)),
        pipelines.new(KEY_STAGES, WRITERS, 2, (tiles.new_tiles(q, KEY_STAGES), tiles.new_tiles(q, KEY_STAGES))),
        tiles.new_tiles(q, 2),
    )
    # Of the (key head, q tile, head of the group) triples.
    own = ranges.share(tile_count(batching, call.sizes, q_len, 1, ROWS) * heads * GROUP, arrivals, count_blocks)
    gl.warp_specialize(
        [
            (_consume, (results, shared, call, own, GROUP, 0)),
            (_consume, (results, shared, call, own, GROUP, 1)),
            (_produce, (q, k, v, shared, call, own, GROUP)),
        ],
        [4, 4],
        [232, 40],
    )
