"""The forward kernel for windows of up to 128 keys.

64 queries see at most three tiles of 64 keys. Each block slides along a stretch of the sequence with those tiles in a
ring in shared memory, loading one new tile for each 64 tokens. Its two consumer warpgroups take the group's heads in
turn. Rows are whole, so the softmax needs no rescaling.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.arguments import SIZES, View
from ..common.softmax import NO_MAX, load_sinks
from ..common.visibility import Batching, Sequence, Sizes, locate, tile_count
from . import fold, registers, rings, tiles, transfers
from .rings import Ring, slot
from .tiles import ROWS, Call, Run
from .transfers import Array


class Shared(NamedTuple):
    q_ring: Ring  # the consumers take turns
    key_ring: Ring
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    staging: gl.shared_memory_descriptor


class Stop(NamedTuple):
    """One place of the sliding window: 64 tokens of one key head."""

    sequence: Sequence
    kv_head: gl.tensor
    begin: gl.tensor  # the first query
    start: gl.tensor  # the first key of the three tiles
    heads_begin: gl.tensor  # the query heads that are this block's
    heads_end: gl.tensor
    fresh: gl.tensor  # how many of the three tiles the stop before did not have


@gluon.jit
def _stretch(call: Call, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """This block's equal share of the (key head, tile, head of the group) triples."""
    sizes = tiles.sizes_of(call)
    return tiles.share(tile_count(call.batching, sizes, sizes.q_len, 1, ROWS) * sizes.heads * GROUP)


@gluon.jit
def _stop(
    call: Call, index: gl.tensor, first: gl.tensor, last: gl.tensor, loaded: gl.tensor, GROUP: gl.constexpr
) -> Stop:
    sizes = tiles.sizes_of(call)
    count = tile_count(call.batching, sizes, sizes.q_len, 1, ROWS)
    kv_head = index // count
    sequence, tile = locate(call.batching, sizes, index % count, 1, ROWS, False)
    begin = sequence.queries.begin + tile * ROWS
    idle = begin >= sequence.queries.end
    heads_begin = kv_head * GROUP + gl.maximum(first - index * GROUP, 0)
    heads_end = gl.where(idle, heads_begin, kv_head * GROUP + gl.minimum(last - index * GROUP, GROUP))
    fresh = gl.where(idle, 0, gl.where((tile == 0) | (loaded == 0), 3, 1))  # bad cu_seqlens may skip the first stop
    return Stop(sequence, kv_head, begin, fold.first_key(sequence.keys.hi, begin), heads_begin, heads_end, fresh)


@gluon.jit
def _produce(
    q: tma.tensor_descriptor,
    k: Array,
    v: Array,
    shared: Shared,
    call: Call,
    GROUP: gl.constexpr,
) -> None:
    first, last = _stretch(call, GROUP)
    n, loaded = 0, 0
    for index in range(first // GROUP, (last + GROUP - 1) // GROUP):
        stop = _stop(call, index, first, last, loaded, GROUP)
        for tile in range(3 - stop.fresh, 3):
            keys = Run(stop.sequence.batch, stop.kv_head, stop.start + tile * ROWS)
            full = rings.acquire(shared.key_ring, loaded)
            transfers.load_only(
                (k.descriptor, v.descriptor),
                (k.view, v.view),
                (slot(shared.k, loaded), slot(shared.v, loaded)),
                keys,
                full,
                call,
                stop.sequence,
                True,
            )
            loaded += 1
        for head in range(stop.heads_begin, stop.heads_end):
            run = Run(stop.sequence.batch, head, stop.begin)
            transfers.load((q,), (slot(shared.q, n),), run, rings.acquire(shared.q_ring, n))
            n += 1
    registers.leave()


@gluon.jit
def _scores(q: gl.tensor, k: gl.shared_memory_descriptor, oldest: gl.tensor) -> gl.tuple:
    """The folded tile and the middle one."""
    x: gl.tuple = ()
    for tile in gl.static_range(3):
        x += (tiles.start_scores(q, slot(k, oldest + tile)),)
    x = hopper.warpgroup_mma_wait(0, deps=x)
    return fold.fold(x[0], x[2], tiles.rows_of(ROWS)), x[1]


@gluon.jit
def _combine(p: gl.tuple, v: gl.shared_memory_descriptor, oldest: gl.tensor) -> gl.tensor:
    """The sum of the three tiles' rows, by these folded weights."""
    middle = tiles.as_operand(p[1], v)
    acc = hopper.warpgroup_mma(middle, slot(v, oldest + 1), tiles.zeros(v.shape[2]), use_acc=False, is_async=True)
    ends = fold.unfold(p[0], tiles.rows_of(ROWS))
    for end in gl.static_range(2):
        acc = hopper.warpgroup_mma(tiles.as_operand(ends[end], v), slot(v, oldest + 2 * end), acc, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[acc])


@gluon.jit
def _attend(
    results: gl.tuple,
    shared: Shared,
    call: Call,
    sequence: Sequence,
    run: Run,
    n: gl.tensor,
    oldest: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    out, lse, sinks = results
    sink = load_sinks(sinks, run.head)
    rings.wait(shared.q_ring, n)
    q = slot(shared.q, n).load(tiles.operand(ROWS))
    rings.release(shared.q_ring, n)
    x = _scores(q, shared.k, oldest)
    if fold.needs_mask(sequence, run.first, ROWS):
        x = fold.hide(x, call, sequence, run.first, tiles.rows_of(ROWS))
    scale = tiles.base2_scale(call)
    peak = gl.maximum(gl.max(gl.maximum(x[0], x[1]), 1) * scale, NO_MAX)
    p = [gl.exp2(tile * scale - peak[:, None]) for tile in x]
    total = gl.sum(p[0] + p[1], 1)
    acc = _combine(p, shared.v, oldest)
    transfers.store_results(
        out, lse, slot(shared.staging, n), acc, peak, total, sink, call, run, sequence.queries.end, GROUP
    )


@gluon.jit
def _consume(results: gl.tuple, shared: Shared, call: Call, GROUP: gl.constexpr, HALF: gl.constexpr) -> None:
    first, last = _stretch(call, GROUP)
    n, loaded = 0, 0
    for index in range(first // GROUP, (last + GROUP - 1) // GROUP):
        stop = _stop(call, index, first, last, loaded, GROUP)
        loaded = rings.slide(shared.key_ring, loaded, stop.fresh, 3)
        for head in range(stop.heads_begin + ((n ^ HALF) & 1), stop.heads_end, 2):
            # The heads share their masks and row tests, but there are no registers to keep them in.
            run = Run(stop.sequence.batch, head, registers.uniform(stop.begin))
            turn, oldest = registers.uniform(n + head - stop.heads_begin), registers.uniform(loaded - 3)
            _attend(results, shared, call, stop.sequence, run, turn, oldest, GROUP)
        n += stop.heads_end - stop.heads_begin
    registers.leave()


@gluon.jit(do_not_specialize=SIZES)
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
    q, k, v = q_descriptor, Array(k_descriptor, k_view), Array(v_descriptor, v_view)
    results = Array(out_descriptor, out_view), lse, sinks
    gl.static_assert(STAGES % 2 == 0, "a slot must always go to the same consumer, which waits only for its own")
    gl.static_assert(KEY_STAGES >= 3, "three tiles are in use at once")
    shared = Shared(
        rings.new_ring(STAGES, 1, 1),
        rings.new_ring(KEY_STAGES, 1, 2),
        tiles.new_tiles(q, STAGES),
        tiles.new_tiles(q, KEY_STAGES),
        tiles.new_tiles(q, KEY_STAGES),
        tiles.new_tiles(q, 2),
    )
    gl.warp_specialize(
        [
            (_consume, (results, shared, call, GROUP, 0)),
            (_consume, (results, shared, call, GROUP, 1)),
            (_produce, (q, k, v, shared, call, GROUP)),
        ],
        [4, 4],
        [232, 40],
    )
