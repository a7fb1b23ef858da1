"""The decode kernels. A block takes one piece of one key head, or a list of them. `combine` merges a tile's pieces."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import decoding, dependent, pieces
from ..common.arguments import View
from ..common.pieces import BAD, EXTRA, UNBOUNDED, Piece, Requests
from ..common.softmax import HIDDEN, NO_MAX, finish, load_sinks
from ..common.visibility import Band, Sizes, cached_sequence, on_edge, restrict
from .cache_tiles import (
    NEW_KEYS,
    KOrV,
    KVSequence,
    append,
    at_slots,
    kv_sequence,
    load_new,
    names_no_page,
    operand,
    scale_of,
    slots_of,
    widen,
)
from .tiles import Rows, Running, Scoring, accumulate, at_rows, load, no_keys, padded, place, rows_of, scores, store

APPEND_TOKENS = tl.constexpr(decoding.APPEND_TOKENS)
_SIZES = [*Requests._fields, "heads", "pages"]


class Queries(NamedTuple):
    q: tl.tensor  # [ROWS, DIM]
    rows: Rows
    band: Band  # ends where the piece does
    scoring: Scoring


@triton.jit
def _shown(key_mask: tl.tensor, mask_len: tl.tensor, kv: KVSequence, first: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if key_mask is not None:
        token = first + tl.arange(0, wanted.shape[0])
        wanted &= tl.load(key_mask + kv.batch.to(tl.int64) * mask_len + token, wanted & (token < mask_len), 1) != 0
    return wanted


@triton.jit
def _attend(
    state: Running,
    queries: Queries,
    k: tl.tensor,
    v: tl.tensor,
    first: tl.tensor,
    shown: tl.tensor,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Running:
    rows = queries.rows
    x, _slope = scores(queries.q, widen(k, queries.q.dtype, HAS_FP8), queries.scoring, PRECISION)  # [ROWS, keys]
    column = tl.arange(0, k.shape[0])
    if on_edge(queries.band, rows.begin, rows.end, first, k.shape[0]):
        x = restrict(x, queries.band, rows.token[:, None], first, column[None, :])
    x = tl.where(shown[None, :], x, HIDDEN)
    return accumulate(state, x, widen(v, queries.q.dtype, HAS_FP8), queries.scoring, rows, first + column, PRECISION)


@triton.jit
def store_partial(
    partials: tl.tensor, row: tl.tensor, valid: tl.tensor, state: Running, v_scale: tl.tensor, V_DIM: tl.constexpr
) -> None:
    row *= V_DIM + EXTRA
    store(place(partials, row, valid, V_DIM), state.acc * v_scale)
    tl.store(partials + row + V_DIM, state.row_max, valid)
    tl.store(partials + row + V_DIM + 1, state.row_sum, valid)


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
) -> None:
    k, v, table, pages, appends = cache[0], cache[1], cache[2], cache[3], cache[4]
    q, out, lse, partials, sinks = tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]
    key_mask, mask_len = tensors[5], tensors[6]
    request, kv_head = piece.request, tl.program_id(0) % sizes.heads
    sequence = cached_sequence(request, sizes, False)
    rows = rows_of(sequence, piece.tile, kv_head, sizes, requests.cu_q is not None, GROUP, ROWS)
    sink = load_sinks(sinks, rows.head)  # now, so that the end does not wait for memory
    kv = kv_sequence(requests, request, kv_head, pages)
    start, stop = piece.start, piece.stop
    if not LISTED:  # an equal share for each split
        share = tl.cdiv(rows.stop - rows.start, tl.num_programs(1) * NEW_KEYS) * NEW_KEYS
        start = tl.program_id(1) * share
        stop = tl.where(tl.program_id(1) == tl.num_programs(1) - 1, UNBOUNDED, start + share)
    begin, end = tl.minimum(rows.start + start, rows.stop), tl.minimum(rows.start + stop, rows.stop)

    band = Band(sequence.keys.lo, sequence.keys.hi, begin, end)
    q_tile = load(at_rows(q, sequence, rows, DIM))
    if k.cache.data.dtype.element_ty == tl.uint8:
        q_tile, gain = operand(q_tile, scoring, k.scale, kv.batch, kv.head)
        scoring = Scoring(scoring.scale, gain, scoring.capped, None, None)
    queries = Queries(q_tile, rows, band, scoring)
    state = no_keys(ROWS, V_DIM)
    cached = tl.minimum(end, kv.length)
    for first in range(begin, cached, KEYS):
        shown = _shown(key_mask, mask_len, kv, first, tl.arange(0, KEYS) < cached - first)
        slots = slots_of(kv, table, first, shown, PAGE)
        k_tile, v_tile = load(at_slots(k.cache, kv.head, slots, DIM)), load(at_slots(v.cache, kv.head, slots, V_DIM))
        state = _attend(state, queries, k_tile, v_tile, first, slots.present, HAS_FP8, PRECISION)
    if k.new is not None:
        for first in tl.range(tl.maximum(begin, kv.length), end, NEW_KEYS, num_stages=1):
            shown = _shown(key_mask, mask_len, kv, first, tl.arange(0, NEW_KEYS) < end - first)
            shown = slots_of(kv, table, first, shown, PAGE, True).present
            k_tile, v_tile = load_new(k, kv, first, shown, DIM), load_new(v, kv, first, shown, V_DIM)
            state = _attend(state, queries, k_tile, v_tile, first, shown, HAS_FP8, PRECISION)
    bad = request.end == BAD
    if table is not None:
        bad |= names_no_page(kv, table, begin, end, PAGE)
    state = Running(state.row_max, tl.where(bad, float("nan"), state.row_sum), state.acc)

    if piece.slot < 0:
        factor, row_lse = finish(state.row_max, state.row_sum, sink)
        store(at_rows(out, sequence, rows, V_DIM), state.acc * (factor * scale_of(v.scale, kv.batch, kv.head))[:, None])
        tl.store(lse + rows.index, row_lse, rows.valid)
    else:
        if LISTED:
            row = (piece.slot * sizes.heads + kv_head).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        else:
            batches = sizes.batch if requests.cu_q is None else 1
            row = piece.slot.to(tl.int64) * batches * sizes.heads * GROUP * sizes.q_len + rows.index
        store_partial(partials, row, rows.valid, state, scale_of(v.scale, kv.batch, kv.head), V_DIM)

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
) -> None:
    dependent.wait(EARLY)
    requests = Requests(lengths, length_stride, cu_q, batch, q_len, new_len, capacity, limit, left)
    sizes = Sizes(batch, heads, q_len, capacity, -left, right + 1)
    cache, tensors = (k, v, table, pages, appends), (q, out, lse, partials, sinks, key_mask, mask_len)
    index = tl.program_id(0) // heads
    while index >= 0:
        if listed is None:
            request, tile = pieces.find(requests, maxima, index, tl.num_programs(0) // heads, GROUP, ROWS)
            piece = Piece(request, tile, 0, 0, tl.where(tl.num_programs(1) == 1, -1, tl.program_id(1)), -1, 0)
        else:
            piece = pieces.read(listed, index)
        if piece.tile * ROWS < (piece.request.q_end - piece.request.q_begin) * GROUP:
            # fmt: off
            _piece(piece, requests, sizes, cache, tensors, scoring,
                   GROUP, DIM, V_DIM, PAGE, HAS_FP8, PRECISION, ROWS, KEYS, listed is not None)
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


@triton.jit
def _merge(
    results: tl.tuple,
    index: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    V_DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Gives element `index` of the LSE and its row of `out`, from the partial rows `first + n * stride`."""
    partials, out, lse, sinks, heads, q_len = results[0], results[1], results[2], results[3], results[4], results[5]
    row_max, row_sum = tl.full([], NO_MAX, tl.float32), tl.zeros([], tl.float32)
    acc = tl.zeros([PARTS, padded(V_DIM)], tl.float32)
    for done in range(0, parts, PARTS):
        part = done + tl.arange(0, PARTS)
        row, valid = (part.to(tl.int64) * stride + first) * (V_DIM + EXTRA), part < parts
        maxima = tl.load(partials + row + V_DIM, valid, NO_MAX)
        new_max = tl.maximum(row_max, tl.max(maxima))
        decay, weight = tl.exp2(row_max - new_max), tl.exp2(maxima - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weight * tl.load(partials + row + V_DIM + 1, valid, 0.0))
        acc = acc * decay + weight[:, None] * load(place(partials, row, valid, V_DIM))
    batch_head, column = index // q_len, tl.arange(0, padded(V_DIM))
    factor, row_lse = finish(row_max, row_sum, load_sinks(sinks, batch_head % heads))
    at = out.data + batch_head // heads * out.batch + index % q_len * out.token + batch_head % heads * out.head
    tl.store(at + column, tl.sum(acc, 0) * factor, column < V_DIM)
    tl.store(lse + index, row_lse)


@triton.jit(do_not_specialize=["splits", "heads", "q_len"])
def combine(
    partials: tl.tensor,
    out: View,
    lse: tl.tensor,
    sinks: tl.tensor,
    listed: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    V_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PACKED: tl.constexpr,
    PARTS: tl.constexpr,  # at a time
    EARLY: tl.constexpr,
) -> None:
    """A block for each element of the LSE or, with a list, for some rows of a tile that a worker's first piece ends."""
    dependent.wait(EARLY)
    results = partials, out, lse, sinks, heads * GROUP, q_len
    if listed is None:
        index = tl.program_id(0).to(tl.int64)
        _merge(results, index, index, tl.num_programs(0), splits, V_DIM, PARTS)
    else:
        piece, kv_head = pieces.read(listed, tl.program_id(0) // heads), tl.program_id(0) % heads
        batch, q_begin, q_end, _end = piece.request
        count = tl.where(piece.parts > 0, tl.minimum((q_end - q_begin) * GROUP - piece.tile * ROWS, ROWS), 0)
        batch_head = ((0 if PACKED else batch) * heads + kv_head).to(tl.int64) * GROUP
        for own in range(tl.program_id(1), count, tl.num_programs(1)):
            row, first = piece.tile * ROWS + own, ((piece.slot - piece.parts + 1) * heads + kv_head) * ROWS + own
            index = (batch_head + row % GROUP) * q_len + q_begin + row // GROUP
            _merge(results, index, first, heads * ROWS, piece.parts, V_DIM, PARTS)
