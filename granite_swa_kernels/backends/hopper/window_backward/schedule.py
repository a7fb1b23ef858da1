"""The producer. It describes each of the block's q tiles to the consumers, and loads its keys and its steps' rows."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.softmax import base2, statistics
from ...common.visibility import Sizes, locate, tile_count
from .. import pipelines, registers, tiles, transfers, triangles
from ..compat import tma_load
from ..pipelines import buffer, buffers
from ..tiles import ROWS, Call, TileOrigin
from ..transfers import GlobalTensor
from .shared import (
    DLSE,
    DOUT,
    LSE,
    PAIR,
    STATS_AT,
    TILES,
    TOKENS,
    Q,
    QTile,
    Shared,
    Step,
    first_key,
    head_and_query,
    read_q_tile,
    sequence_of,
    step_count,
    tma_box,
)


@gluon.jit
def _end(call: Call, sizes: Sizes, last: gl.tensor) -> gl.tensor:
    """Of the q tiles that the block passes, if its own end at `last`."""
    total = tile_count(call.batching, sizes, sizes.q_len, 1, TOKENS) * sizes.heads
    return gl.minimum(last + (sizes.hi - sizes.lo + TOKENS - 2) // TOKENS, total)


@gluon.jit
def _q_tile(call: Call, own: gl.tuple, index: gl.tensor, kv_loaded: gl.tensor) -> tuple[QTile, gl.tensor]:
    """Also whether the block needs this q tile: it has queries, of a sequence that starts before the range ends."""
    sizes = tiles.sizes_of(call, index)
    first, last = own
    end = _end(call, sizes, last)
    count = tile_count(call.batching, sizes, sizes.q_len, 1, TOKENS)
    sequence, tile = locate(call.batching, sizes, index % count, 1, TOKENS, False)
    keys, begin = sequence.keys, sequence.queries.begin + tile * TOKENS
    newest = triangles.first_key(keys.hi, begin) + triangles.WIDTH
    new_kv = gl.where((tile == 0) | (kv_loaded == 0), TILES, 1)  # bad cu_seqlens may skip the first q tile
    owned_begin = gl.maximum(newest - TOKENS * gl.minimum(index - first, TILES), sequence.k_begin)
    q_tile = QTile(
        new_kv,
        kv_loaded + new_kv,
        (begin + TOKENS >= sequence.queries.end) | (index + 1 == end),
        sequence.batch,
        index // count,
        begin,
        sequence.queries.end,
        index < last,
        gl.where(tile <= index - first, sequence.k_begin, owned_begin),
        gl.minimum(newest + TOKENS * gl.minimum(last - index, 1), sequence.k_end),
        triangles.needs_mask(sequence, begin, TOKENS),
        keys.lo,
        keys.hi,
        keys.begin,
        keys.end,
        sequence.holes,
    )
    return q_tile, (begin < sequence.queries.end) & (index - tile < last)


@gluon.jit
def _load_keys(k: GlobalTensor, v: GlobalTensor, shared: Shared, call: Call, q_tile: QTile, n: gl.tensor) -> None:
    origin = TileOrigin(q_tile.batch, q_tile.kv_head, first_key(q_tile) + (TILES + n - q_tile.kv_loaded) * TOKENS)
    descriptors, stage = (k.descriptor, v.descriptor), buffers(shared.kv, n)
    full = pipelines.acquire(shared.kv, n)
    transfers.load_only(descriptors, (k.view, v.view), stage, origin, full, call, sequence_of(q_tile), True)


@gluon.jit
def _load_step(inputs: gl.tuple, shared: Shared, call: Call, step: Step, GROUP: gl.constexpr) -> None:
    """TMA gives zeros for the head that an odd group lacks."""
    DIM: gl.constexpr = shared.rows.buffers[Q].shape[2]
    q, dout, lse, dlse = inputs
    n, q_tile = step.n, read_q_tile(shared, step.q_index)
    full = pipelines.acquire(shared.rows, n)
    hopper.fence_async_shared()  # the consumers may have read these buffers with ordinary loads
    mbarrier.expect(full, 2 * ROWS * DIM * 2)
    for first in gl.static_range(0, ROWS, PAIR):
        head, query = head_and_query(step, first, GROUP)
        for column in gl.static_range(0, DIM, 64):
            at = [q_tile.batch, q_tile.kv_head, head, q_tile.begin + query, column]
            tma_load(q, at, full, tma_box(buffer(shared.rows, n, Q), first, column))
            tma_load(dout, at, full, tma_box(buffer(shared.rows, n, DOUT), first, column))
    head, query = head_and_query(step, gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0])), GROUP)
    token, q_len = q_tile.begin + query, tiles.sizes_of(call, n).q_len
    batch_head = tiles.batch_head(call, TileOrigin(q_tile.batch, q_tile.kv_head * GROUP + head, token), GROUP)
    valid = (token < q_tile.end) & (head < GROUP)
    row_lse = gl.load(lse + batch_head * q_len + token, valid, 0.0)
    if dlse is not None:
        buffer(shared.rows, n, DLSE).store(gl.load(dlse + batch_head * q_len + token, valid, 0.0))
    offset = gl.where(valid & (q_tile.owned != 0), statistics(0, batch_head, token, q_len), -1)
    buffer(shared.rows, n, STATS_AT).store(offset)
    buffer(shared.rows, n, LSE).store(base2(row_lse, q.dtype))
    pipelines.arrive(full)


@gluon.jit
def produce(
    inputs: gl.tuple, k: GlobalTensor, v: GlobalTensor, shared: Shared, call: Call, own: gl.tuple, GROUP: gl.constexpr
) -> None:
    index, end = own[0], _end(call, tiles.sizes_of(call), own[1])
    q_index, kv_loaded = 0, 0
    while tl.condition(index < end, disable_licm=True):
        q_tile, needed = _q_tile(call, own, index, kv_loaded)
        if needed:
            pipelines.post(shared.q_tiles, q_index, q_tile)
            for n in tl.range(kv_loaded, q_tile.kv_loaded, disable_licm=True):
                _load_keys(k, v, shared, call, read_q_tile(shared, registers.afresh(q_index)), n)
            q_index = registers.afresh(q_index)
            for i in range(step_count(GROUP)):
                step = Step(q_index * step_count(GROUP) + i, q_index, kv_loaded - TILES)
                _load_step(inputs, shared, call, step, GROUP)
            q_index, kv_loaded = q_index + 1, read_q_tile(shared, q_index).kv_loaded
        index += 1
    pipelines.post(shared.q_tiles, q_index, ())
    registers.leave()
