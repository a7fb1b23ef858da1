"""The decode kernel, whose block takes one piece of one key head or a list of them, and the separate append."""

import triton
import triton.language as tl

from ..common import decoding, dependent, pieces
from ..common.arguments import View
from ..common.pieces import UNBOUNDED, Piece, Requests
from ..common.softmax import finish, load_sinks
from ..common.visibility import Sizes, cached_sequence
from .cache_softmax import Queries, Source, origin_of, softmax
from .cache_tiles import (
    NEW_KEYS,
    KOrV,
    append,
    kv_sequence,
    operand,
    scale_of,
)
from .invariant import aligned, finished, merged
from .partials import split_rows, store_partial
from .tiles import (
    Rows,
    Scoring,
    at_rows,
    load,
    no_keys,
    rows_of,
    steps,
    store,
)

APPEND_TOKENS = tl.constexpr(decoding.APPEND_TOKENS)
_SIZES = [*Requests._fields, "heads", "pages"]


@triton.jit
def _partial_rows(
    slot: tl.tensor,
    rows: Rows,
    requests: Requests,
    sizes: Sizes,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    LISTED: tl.constexpr,
) -> tl.tensor:
    if LISTED:
        row = (slot * sizes.heads + rows.kv_head).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    else:
        batches = sizes.batch if requests.cu_q is None else 1
        row = slot.to(tl.int64) * batches * sizes.heads * GROUP * sizes.q_len + rows.index
    return row


@triton.jit
def _piece(
    piece: Piece,
    requests: Requests,
    sizes: Sizes,
    cache: tl.tuple,
    tensors: tl.tuple,
    scoring: Scoring,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LISTED: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    k, v, table, pages, appends = cache[0], cache[1], cache[2], cache[3], cache[4]
    q, out, lse, partials, sinks = tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]
    request, kv_head = piece.request, tl.program_id(0) % sizes.heads
    sequence = cached_sequence(request, sizes, False)
    rows = rows_of(sequence, piece.tile, kv_head, sizes, requests.cu_q is not None, GROUP, ROWS)
    sink = load_sinks(sinks, rows.head)  # now, so that the end does not wait for memory
    kv = kv_sequence(requests, request, kv_head, pages)
    start, stop = piece.start, piece.stop
    if not LISTED:  # an equal share of the keys for each block, or one fixed split
        share = tl.cdiv(rows.stop - rows.start, tl.num_programs(1) * NEW_KEYS) * NEW_KEYS if SPLIT is None else 1
        start = tl.program_id(1) * share
        stop = tl.where(tl.program_id(1) == tl.num_programs(1) - 1, UNBOUNDED, start + share)
    if SPLIT is None:
        begin, end = tl.minimum(rows.start + start, rows.stop), tl.minimum(rows.start + stop, rows.stop)

    q_tile = load(at_rows(q, sequence, rows, DIM))
    if k.cache.data.dtype.element_ty == tl.uint8:
        q_tile, gain = operand(q_tile, scoring, k.scale, kv.batch, kv.head)
        scoring = Scoring(scoring.scale, gain, scoring.capped, None, None)
    queries = Queries(q_tile, rows, sequence.keys, scoring)
    source = Source(k, v, kv, table, tensors[5], tensors[6], request.end)
    if SPLIT is None:
        state = softmax(queries, source, begin, end, None, DIM, V_DIM, PAGE, HAS_FP8, PRECISION, KEYS)
        if piece.slot < 0:
            factor, row_lse = finish(state.row_max, state.row_sum, sink)
            at = at_rows(out, sequence, rows, V_DIM)
            store(at, state.acc * (factor * scale_of(v.scale, kv.batch, kv.head))[:, None])
            tl.store(lse + rows.index, row_lse, rows.valid)
        else:
            row = _partial_rows(piece.slot, rows, requests, sizes, GROUP, ROWS, LISTED)
            store_partial(partials, row, rows.valid, state, scale_of(v.scale, kv.batch, kv.head), V_DIM)
    else:  # `start` and `stop` count splits, from the first that the tile sees
        origin, v_scale = origin_of(source), scale_of(v.scale, kv.batch, kv.head)
        seen = tl.maximum(rows.start, origin)
        base, total = aligned(seen, origin, SPLIT), no_keys(ROWS, V_DIM)
        last = piece.prefix - 1 + piece.parts if LISTED else start + 1
        count = tl.where(piece.slot < 0, steps(base, rows.stop, SPLIT, 1), last)
        splits = (0, 1) if SPLIT == UNBOUNDED else (start, tl.where(stop == UNBOUNDED, count, stop))
        for n in range(splits[1] - splits[0]):  # from 0, as in `cache_softmax.py`
            split = splits[0] + n
            end = tl.minimum(base + (split + 1) * SPLIT, rows.stop)
            begin = tl.minimum(tl.maximum(base + split * SPLIT, seen), end)
            state = softmax(queries, source, begin, end, origin, DIM, V_DIM, PAGE, HAS_FP8, PRECISION, KEYS)
            total, part = merged(total, state, v_scale), split + 1 - piece.prefix
            if SPLIT != UNBOUNDED and (piece.slot >= 0) & (part >= 0):
                if LISTED:
                    slot = piece.slot + part * pieces.row_count(request, piece.tile, GROUP, ROWS)
                    row = split_rows(slot + tl.arange(0, ROWS), sizes.heads, kv_head)
                else:
                    row = _partial_rows(piece.slot, rows, requests, sizes, GROUP, ROWS, LISTED)
                store_partial(partials, row, rows.valid, total, 1.0, V_DIM)
                total = no_keys(ROWS, V_DIM)
        if piece.slot < 0:
            result, row_lse = finished(total, sink)
            store(at_rows(out, sequence, rows, V_DIM), result)
            tl.store(lse + rows.index, row_lse, rows.valid)

    if k.new is not None and (appends != 0) & (stop == UNBOUNDED):
        tl.debug_barrier()  # in a ring, other warps may still be reading these slots
        tiles = tl.cdiv((request.q_end - request.q_begin) * GROUP, ROWS)
        append(k, v, kv, table, piece.tile, tiles, DIM, V_DIM, PAGE)


@triton.jit(do_not_specialize=[*_SIZES, "mask_len", "right", "appends"])
def decode(
    lengths: tl.tensor,
    length_stride: tl.tensor,
    cu_q: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    left: tl.tensor,
    k: KOrV,
    v: KOrV,
    table: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    maxima: tl.tensor,
    listed: tl.tensor,
    q: View,
    out: View,
    lse: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    key_mask: tl.tensor,
    mask_len: tl.tensor,
    scoring: Scoring,
    right: tl.tensor,
    appends: tl.tensor,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
    SPLIT: tl.constexpr = None,  # see `invariant.py`
) -> None:
    dependent.wait(EARLY)
    requests = Requests(lengths, length_stride, cu_q, batch, q_len, new_len, capacity, limit, left)
    sizes = Sizes(batch, heads, q_len, capacity, -left, right + 1)
    cache, tensors = (k, v, table, pages, appends), (q, out, lse, partials, sinks, key_mask, mask_len)
    index = tl.program_id(0) // heads
    while index >= 0:
        if listed is None:
            request, tile = pieces.find(requests, maxima, index, tl.num_programs(0) // heads, GROUP, ROWS)
            piece = Piece(request, tile, 0, 0, tl.where(tl.num_programs(1) == 1, -1, tl.program_id(1)), -1, 0, 1)
        else:
            piece = pieces.read(listed, index)
        if piece.tile * ROWS < (piece.request.q_end - piece.request.q_begin) * GROUP:
            # fmt: off
            _piece(piece, requests, sizes, cache, tensors, scoring,
                   GROUP, DIM, V_DIM, PAGE, HAS_FP8, PRECISION, ROWS, KEYS, listed is not None, SPLIT)
            # fmt: on
        index = index * 0 + piece.following


@triton.jit(do_not_specialize=_SIZES)
def append_apart(
    lengths: tl.tensor,
    length_stride: tl.tensor,
    cu_q: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    left: tl.tensor,
    k: KOrV,
    v: KOrV,
    table: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    maxima: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    """Its tiles are of the new tokens, which stand in for the queries."""
    dependent.wait(EARLY)
    requests = Requests(lengths, length_stride, cu_q, batch, new_len, new_len, capacity, limit, left)
    index, count = tl.program_id(0) // heads, tl.num_programs(0) // heads
    request, tile = pieces.find(requests, maxima, index, count, 1, APPEND_TOKENS)
    tiles = tl.cdiv(request.q_end - request.q_begin, APPEND_TOKENS)
    if tile < tiles:
        append(
            k, v, kv_sequence(requests, request, tl.program_id(0) % heads, pages), table, tile, tiles, DIM, V_DIM, PAGE
        )
