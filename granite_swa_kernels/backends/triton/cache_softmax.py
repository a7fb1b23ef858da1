"""The decode kernel's online softmax over a range of a sequence's keys, in the cache or new."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.pieces import BAD
from ..common.softmax import HIDDEN
from ..common.visibility import Band, on_edge, restrict
from .cache_tiles import (
    NEW_KEYS,
    KOrV,
    KVSequence,
    at_slots,
    load_either,
    load_new,
    names_no_page,
    slots_of,
    widen,
    widen_once,
)
from .invariant import aligned
from .tiles import (
    Rows,
    Running,
    Scoring,
    accumulate,
    load,
    no_keys,
    opaque,
    scores,
    within,
)


class Queries(NamedTuple):
    q: tl.tensor  # [ROWS, DIM]
    rows: Rows
    band: Band
    scoring: Scoring


class Source(NamedTuple):
    """Where one key head of a sequence has its keys, and what hides them."""

    k: KOrV
    v: KOrV
    kv: KVSequence
    table: tl.tensor
    key_mask: tl.tensor
    mask_len: tl.tensor
    end: tl.tensor  # of its `Request`


@triton.jit
def _shown(source: Source, first: tl.tensor, wanted: tl.tensor, INVARIANT: tl.constexpr) -> tl.tensor:
    if source.key_mask is not None:
        token, length = first + tl.arange(0, wanted.shape[0]), source.mask_len
        row = source.key_mask + source.kv.batch.to(tl.int64) * length
        wanted &= tl.load(row + token, wanted & (token < length), 1) != 0
        wanted = opaque(wanted) if INVARIANT else wanted
    return wanted


@triton.jit
def _attend(
    state: Running,
    queries: Queries,
    k: tl.tensor,
    v: tl.tensor,
    first: tl.tensor,
    shown: tl.tensor,
    holes: tl.tensor,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> Running:
    """Without `holes`, the band hides all that is not `shown`. An FP8 tile's way to the product decides its order."""
    rows = queries.rows
    dtype: tl.constexpr = queries.q.dtype
    k = widen_once(k, dtype, HAS_FP8) if INVARIANT else widen(k, dtype, HAS_FP8)
    x, _slope = scores(queries.q, k, queries.scoring, PRECISION)  # [ROWS, keys]
    column = tl.arange(0, k.shape[0])
    if on_edge(queries.band, rows.begin, rows.end, first, k.shape[0]):
        x = restrict(x, queries.band, rows.token[:, None], first, column[None, :])
    if holes:
        x = tl.where(shown[None, :], x, HIDDEN)
    v = widen_once(v, dtype, HAS_FP8) if INVARIANT else widen(v, dtype, HAS_FP8)
    return accumulate(state, x, v, queries.scoring, rows, first + column, PRECISION, INVARIANT)


@triton.jit
def origin_of(source: Source) -> tl.tensor:
    """The sequence's first token that the mask shows."""
    BLOCK: tl.constexpr = 2048
    origin = source.kv.batch * 0
    if source.key_mask is not None:
        first, origin = origin, origin + source.mask_len
        while first < origin:
            token = first + tl.arange(0, BLOCK)
            origin = tl.min(tl.where(_shown(source, first, token < origin, False), token, origin))
            first += BLOCK
    return origin


@triton.jit
def softmax(
    queries: Queries,
    source: Source,
    begin: tl.tensor,
    end: tl.tensor,
    origin: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    KEYS: tl.constexpr,
) -> Running:
    """Over the keys `[begin, end)`. Given an `origin`, tiles are aligned to it, and one may hold old and new tokens."""
    INVARIANT: tl.constexpr = origin is not None
    NEW: tl.constexpr = KEYS if INVARIANT else NEW_KEYS
    k, v, kv, table = source.k, source.v, source.kv, source.table
    band = Band(queries.band.lo, queries.band.hi, begin, end)
    queries = Queries(queries.q, queries.rows, band, queries.scoring)
    state = no_keys(queries.q.shape[0], V_DIM)
    start, cached = begin, tl.minimum(end, kv.length)
    if INVARIANT:
        start, cached = aligned(begin, origin, KEYS), tl.where(cached < end, aligned(cached, origin, KEYS), cached)
    if INVARIANT and source.key_mask is None:  # a padded tile has many more scores to mask
        holes = table is not None and names_no_page(kv, table, begin, end, PAGE, True)
    else:
        holes: tl.constexpr = True  # type: ignore[no-redef]
    # A loop that loads tiles counts from 0 in constant steps. Triton's analysis of alignment may give up on any other,
    # for reasons far from the loop, and then loads one element at a time.
    for offset in range(0, cached - start, KEYS):
        first = start + offset
        shown = _shown(source, first, within(tl.arange(0, KEYS), first, begin, cached, INVARIANT), INVARIANT)
        slots = slots_of(kv, table, first, shown, PAGE, False, tl.maximum(first, begin) if INVARIANT else None)
        k_tile, v_tile = load(at_slots(k.cache, kv.head, slots, DIM)), load(at_slots(v.cache, kv.head, slots, V_DIM))
        state = _attend(state, queries, k_tile, v_tile, first, slots.present, holes, HAS_FP8, PRECISION, INVARIANT)
    if k.new is not None:
        start = tl.maximum(start, cached if INVARIANT else kv.length)
        for offset in tl.range(0, end - start, NEW, num_stages=1):
            first = start + offset
            shown = _shown(source, first, within(tl.arange(0, NEW), first, begin, end, INVARIANT), INVARIANT)
            slots = slots_of(kv, table, first, shown, PAGE, True)
            if INVARIANT:
                k_tile, v_tile = load_either(k, kv, first, slots, DIM), load_either(v, kv, first, slots, V_DIM)
            else:
                k_tile = load_new(k, kv, first, slots.present, DIM)
                v_tile = load_new(v, kv, first, slots.present, V_DIM)
            state = _attend(state, queries, k_tile, v_tile, first, slots.present, holes, HAS_FP8, PRECISION, INVARIANT)
    bad = source.end == BAD
    if table is not None and holes:
        bad |= names_no_page(kv, table, begin, end, PAGE, False)
    return Running(state.row_max, tl.where(bad, float("nan"), state.row_sum), state.acc)
