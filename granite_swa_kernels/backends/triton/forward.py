"""The forward kernel: one block for each tile of queries, with an online softmax over its keys."""

import triton
import triton.language as tl

from ..common import chunks
from ..common.arguments import SIZES, View
from ..common.pieces import UNBOUNDED
from ..common.softmax import finish, load_sinks
from ..common.visibility import Batching, Sizes, apply_mask, poisoned
from .cache_tiles import load_cached, operand, scale_of, widen_once
from .invariant import aligned, finished, merged
from .partials import split_rows, store_partial
from .tiles import (
    Scoring,
    accumulate,
    at_rows,
    block_number,
    load,
    load_keys,
    no_keys,
    query_tile,
    scores,
    steps,
    store,
)


@triton.jit(do_not_specialize=SIZES)
def forward(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    sinks: tl.tensor,
    batching: Batching,
    scoring: Scoring,
    batch: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    partials: tl.tensor = None,  # on a cache, for the parts of a tile that `chunks.py` has cut
    k_scale: tl.tuple = None,  # of an FP8 cache, each a `Scale`
    v_scale: tl.tuple = None,
    HAS_FP8: tl.constexpr = False,
    SPLIT: tl.constexpr = None,  # see `invariant.py`
) -> None:
    INVARIANT: tl.constexpr = SPLIT is not None
    sizes = Sizes(batch, heads, q_len, k_len, lo, hi)
    if batching.chunks is not None and block_number(batching, sizes) < 0:
        return
    sequence, rows = query_tile(batching, sizes, GROUP, ROWS)
    if rows.begin >= rows.end:
        return
    q_tile = load(at_rows(q, sequence, rows, DIM))  # [ROWS, DIM]
    if k.data.dtype.element_ty == tl.uint8:
        q_tile, gain = operand(q_tile, scoring, k_scale, sequence.batch, rows.kv_head)
        scoring = Scoring(scoring.scale, gain, scoring.capped, None, None)
    state, start = no_keys(ROWS, V_DIM), rows.start
    if INVARIANT:
        origin = sequence.keys.begin if batching.chunks is None else 0
        total, start = state, aligned(rows.start, origin, KEYS)
        v_gain = None if v_scale is None else scale_of(v_scale, sequence.batch, rows.kv_head)
    for step in range(steps(start, rows.stop, KEYS, 1)):
        first = start + step * KEYS
        if batching.chunks is None:
            keys = load_keys(k, v, batching, sizes, sequence, rows, first, KEYS, DIM, V_DIM, INVARIANT)
        else:
            keys = load_cached(k, v, batching, sizes, sequence, rows, first, KEYS, DIM, V_DIM, INVARIANT)
        x, _slope = scores(q_tile, widen_once(keys.k, q_tile.dtype, HAS_FP8), scoring, PRECISION)  # [ROWS, KEYS]
        x = apply_mask(x, batching, sizes, sequence, rows.begin, rows.end, rows.token, first, keys.column)
        v_tile = widen_once(keys.v, q_tile.dtype, HAS_FP8)
        if INVARIANT and SPLIT != UNBOUNDED and aligned(first, origin, SPLIT) == first:
            total, state = merged(total, state, v_gain), no_keys(ROWS, V_DIM)
        state = accumulate(state, x, v_tile, scoring, rows, first + keys.column, PRECISION, INVARIANT)
    if INVARIANT:
        state = merged(total, state, v_gain)
    if batching.chunks is not None:
        slot = chunks.read(batching.chunks, block_number(batching, sizes) // heads).slot
        if slot >= 0:
            if INVARIANT:
                row = split_rows(slot + tl.arange(0, ROWS), heads, rows.kv_head)
            else:
                row = (slot * heads + rows.kv_head) * ROWS + tl.arange(0, ROWS)
            part_scale = scale_of(None if INVARIANT else v_scale, sequence.batch, rows.kv_head)
            store_partial(partials, row, rows.valid, state, part_scale, V_DIM)
            return
    sink = poisoned(load_sinks(sinks, rows.head), batching, sequence)
    if INVARIANT:
        result, row_lse = finished(state, sink)
        store(at_rows(out, sequence, rows, V_DIM), result)
    else:
        factor, row_lse = finish(state.row_max, state.row_sum, sink)
        if v_scale is not None:
            factor *= scale_of(v_scale, sequence.batch, rows.kv_head)
        store(at_rows(out, sequence, rows, V_DIM), state.acc * factor[:, None])
    tl.store(lse + rows.index, row_lse, rows.valid)
