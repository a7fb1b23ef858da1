"""The kernels for a KV cache. A block takes a tile of queries and one split of their keys; `combine` merges splits."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import decoding
from ..common.arguments import View
from ..common.softmax import HIDDEN, NO_MAX, finish, load_sinks
from ..common.visibility import Band, Batching, Sizes, on_edge, reach, restrict
from .cache_tiles import (
    NEW_KEYS,
    KOrV,
    KVSequence,
    append,
    at_slots,
    cached_tokens,
    load_new,
    names_no_page,
    scale_of,
    slots_of,
    widen,
)
from .tiles import Rows, Running, Scoring, accumulate, at_rows, load, no_keys, padded, place, query_tile, scores, store

EXTRA = tl.constexpr(decoding.PARTIAL_EXTRA)
_KV_SIZES = ["lengths", "length_stride", "heads", "new_len", "capacity", "limit", "pages"]


class Queries(NamedTuple):
    q: tl.tensor  # [ROWS, DIM]
    rows: Rows
    band: Band  # ends where the split does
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


@triton.jit(do_not_specialize=[*_KV_SIZES, "mask_len", "batch", "q_len", "left", "right", "appends"])
def decode(
    k: KOrV,
    v: KOrV,
    table: tl.tensor,
    lengths: tl.tensor,
    length_stride: tl.tensor,
    heads: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    pages: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    q: View,
    out: View,
    lse: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    key_mask: tl.tensor,
    mask_len: tl.tensor,
    scoring: Scoring,
    batch: tl.tensor,
    q_len: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    appends: tl.tensor,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    split, splits = tl.program_id(1), tl.num_programs(1)
    sequence, rows = query_tile(
        Batching(None, None, None, None, None), Sizes(batch, heads, q_len, 0, 0, 0), GROUP, ROWS
    )
    sink = load_sinks(sinks, rows.head)  # now, so that the end does not wait for memory
    length, end, bad = cached_tokens(lengths, sequence.batch * length_stride, new_len, limit)
    kv = KVSequence(sequence.batch, rows.kv_head, length, end, capacity, pages)
    band = Band(kv.end - q_len - left, kv.end - q_len + right + 1, 0, kv.end)
    begin, end = reach(band, rows.begin, rows.end)
    share = tl.cdiv(end - begin, splits * NEW_KEYS) * NEW_KEYS
    begin = tl.minimum(begin + split * share, end)
    end = tl.minimum(begin + share, end)

    if k.scale is not None:
        gain = scale_of(k, kv) if scoring.gain is None else scale_of(k, kv) * scoring.gain
        scaled = Scoring(scoring.scale, gain, scoring.capped, None, None)
    else:
        scaled = scoring
    queries = Queries(load(at_rows(q, sequence, rows, DIM)), rows, Band(band.lo, band.hi, begin, end), scaled)
    state = no_keys(ROWS, V_DIM)
    stop = tl.minimum(end, length)
    for first in range(begin, stop, KEYS):
        shown = _shown(key_mask, mask_len, kv, first, tl.arange(0, KEYS) < stop - first)
        slots = slots_of(kv, table, first, shown, PAGE)
        k_tile, v_tile = load(at_slots(k.cache, kv, slots, DIM)), load(at_slots(v.cache, kv, slots, V_DIM))
        state = _attend(state, queries, k_tile, v_tile, first, slots.present, HAS_FP8, PRECISION)
    if k.new is not None:
        for first in tl.range(tl.maximum(begin, length), end, NEW_KEYS, num_stages=1):
            shown = _shown(key_mask, mask_len, kv, first, tl.arange(0, NEW_KEYS) < end - first)
            k_tile, v_tile = load_new(k, kv, first, shown, DIM), load_new(v, kv, first, shown, V_DIM)
            state = _attend(state, queries, k_tile, v_tile, first, shown, HAS_FP8, PRECISION)
    if table is not None:
        bad |= names_no_page(kv, table, begin, end, PAGE)
    state = Running(state.row_max, tl.where(bad, float("nan"), state.row_sum), state.acc)

    if splits == 1:
        factor, row_lse = finish(state.row_max, state.row_sum, sink)
        store(at_rows(out, sequence, rows, V_DIM), state.acc * (factor * scale_of(v, kv))[:, None])
        tl.store(lse + rows.index, row_lse, rows.valid)
    else:
        row = (split.to(tl.int64) * batch * heads * GROUP * q_len + rows.index) * (V_DIM + EXTRA)
        store(place(partials, row, rows.valid, V_DIM), state.acc * scale_of(v, kv))
        tl.store(partials + row + V_DIM, state.row_max, rows.valid)
        tl.store(partials + row + V_DIM + 1, state.row_sum, rows.valid)

    if k.new is not None and (appends != 0) & (split == splits - 1):
        tl.debug_barrier()  # in a ring, other warps may still be reading these slots
        tiles = tl.cdiv(q_len * GROUP, ROWS)
        append(k, v, kv, table, tl.program_id(0) // heads % tiles, tiles, DIM, V_DIM, PAGE)


@triton.jit(do_not_specialize=_KV_SIZES)
def append_apart(
    k: KOrV,
    v: KOrV,
    table: tl.tensor,
    lengths: tl.tensor,
    length_stride: tl.tensor,
    heads: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    pages: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    length, end, _bad = cached_tokens(lengths, batch * length_stride, new_len, limit)
    kv = KVSequence(batch, head, length, end, capacity, pages)
    append(k, v, kv, table, tl.program_id(1), tl.num_programs(1), DIM, V_DIM, PAGE)


@triton.jit(do_not_specialize=["splits", "heads", "q_len"])
def combine(
    partials: tl.tensor,
    out: View,
    lse: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """One block for each element of the LSE. `heads` are q's."""
    SPLITS: tl.constexpr = 32
    index = tl.program_id(0).to(tl.int64)
    row_max, row_sum = tl.full([], NO_MAX, tl.float32), tl.zeros([], tl.float32)
    acc = tl.zeros([SPLITS, padded(V_DIM)], tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)
        row, valid = (split.to(tl.int64) * tl.num_programs(0) + index) * (V_DIM + EXTRA), split < splits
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
