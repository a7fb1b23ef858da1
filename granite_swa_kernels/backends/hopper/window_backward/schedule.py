"""The producer. Each block has an equal stretch of the stops, and owns the keys that are newest at those.

Its last keys are also seen by the 128 queries after its stretch, so it goes on for those four stops without giving dQ.
No sum then crosses blocks, so none depends on their number or order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.softmax import LOG2E, NO_MAX
from ...common.visibility import Sizes, locate, tile_count
from .. import fold, registers, rings, tiles, transfers
from ..compat import tma_load
from ..rings import slot
from ..tiles import ROWS, Call, Run
from ..transfers import Array
from .shared import HALF, TILES, TOKENS, Shared, Stop, box, first_key, place, post, read, sequence_of, steps


@gluon.jit
def _stretch(call: Call, sizes: Sizes) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The block's first stop, the end of its own, and the end of those that it passes."""
    total = tile_count(call.batching, sizes, sizes.q_len, 1, TOKENS) * sizes.heads
    first, last = tiles.share(total)
    return first, last, gl.minimum(last + (sizes.hi - sizes.lo + TOKENS - 2) // TOKENS, total)


@gluon.jit
def _stop(call: Call, index: gl.tensor, loaded: gl.tensor) -> tuple[Stop, gl.tensor]:
    """Also whether the block makes this stop: it has queries, of a sequence that starts before the stretch ends."""
    sizes = tiles.sizes_of(call, index)
    first, last, end = _stretch(call, sizes)
    count = tile_count(call.batching, sizes, sizes.q_len, 1, TOKENS)
    sequence, tile = locate(call.batching, sizes, index % count, 1, TOKENS, False)
    keys, begin = sequence.keys, sequence.queries.begin + tile * TOKENS
    newest = fold.first_key(keys.hi, begin) + fold.WIDTH
    fresh = gl.where((tile == 0) | (loaded == 0), TILES, 1)  # bad cu_seqlens may skip the first stop
    owned_begin = gl.maximum(newest - TOKENS * gl.minimum(index - first, TILES), sequence.k_begin)
    stop = Stop(
        fresh,
        loaded + fresh,
        (begin + TOKENS >= sequence.queries.end) | (index + 1 == end),
        sequence.batch,
        index // count,
        begin,
        sequence.queries.end,
        index < last,
        gl.where(tile <= index - first, sequence.k_begin, owned_begin),
        gl.minimum(newest + TOKENS * gl.minimum(last - index, 1), sequence.k_end),
        fold.needs_mask(sequence, begin, TOKENS),
        keys.lo,
        keys.hi,
        keys.begin,
        keys.end,
        sequence.holes,
    )
    return stop, (begin < sequence.queries.end) & (index - tile < last)


@gluon.jit
def _load_keys(k: Array, v: Array, shared: Shared, call: Call, stop: Stop, n: gl.tensor) -> None:
    run = Run(stop.batch, stop.kv_head, first_key(stop) + (TILES + n - stop.loaded) * TOKENS)
    descriptors, buffers = (k.descriptor, v.descriptor), (slot(shared.k, n), slot(shared.v, n))
    full = rings.acquire(shared.key_ring, n)
    transfers.load_only(descriptors, (k.view, v.view), buffers, run, full, call, sequence_of(stop), True)


@gluon.jit
def _load_step(inputs: gl.tuple, shared: Shared, call: Call, stop: Stop, n: gl.tensor, GROUP: gl.constexpr) -> None:
    """TMA gives zeros for the head that an odd group lacks."""
    DIM: gl.constexpr = shared.q.shape[2]
    q, dout, lse, dlse = inputs
    full = rings.acquire(shared.q_ring, n)
    hopper.fence_async_shared()  # the consumers may have read these buffers with ordinary loads
    mbarrier.expect(full, 2 * ROWS * DIM * 2)
    for first in gl.static_range(0, ROWS, 2 * HALF):
        member, query = place(n, first, GROUP)
        for column in gl.static_range(0, DIM, 64):
            at = [stop.batch, stop.kv_head, member, stop.begin + query, column]
            tma_load(q, at, full, box(slot(shared.q, n), first, column))
            tma_load(dout, at, full, box(slot(shared.dout, n), first, column))
    member, query = place(n, gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0])), GROUP)
    token = stop.begin + query
    index = tiles.lane_of(call, Run(stop.batch, stop.kv_head * GROUP + member, token), GROUP)
    index = index * tiles.sizes_of(call, n).q_len + token
    valid = (token < stop.end) & (member < GROUP)
    row_lse = gl.load(lse + index, valid, 0.0)
    if dlse is not None:
        slot(shared.dlse, n).store(gl.load(dlse + index, valid, 0.0))
    slot(shared.lse, n).store(gl.maximum(row_lse * LOG2E, NO_MAX))
    rings.arrive(full)


@gluon.jit
def produce(inputs: gl.tuple, k: Array, v: Array, shared: Shared, call: Call, GROUP: gl.constexpr) -> None:
    index, _last, end = _stretch(call, tiles.sizes_of(call))
    done, loaded = 0, 0
    while tl.condition(index < end, disable_licm=True):
        stop, made = _stop(call, index, loaded)
        if made:
            post(shared, done, stop)
            for n in tl.range(loaded, stop.loaded, disable_licm=True):
                _load_keys(k, v, shared, call, read(shared, registers.afresh(done)), n)
            done = registers.afresh(done)
            for step in range(steps(GROUP)):
                _load_step(inputs, shared, call, read(shared, done), done * steps(GROUP) + step, GROUP)
            done, loaded = done + 1, read(shared, done).loaded
        index += 1
    post(shared, done, ())
    registers.leave()
