"""The second backward kernel: dK and dV, one block for each tile of keys, summed over the head group in registers."""

import triton
import triton.language as tl

from ..common.arguments import SIZES, View
from ..common.softmax import HIDDEN, LOG2E
from ..common.visibility import Batching, Sizes, locate, on_edge, queries_of, seen_keys, unmasked, visible
from .tiles import Scoring, dropout, load, padded, scores, store


@triton.jit(do_not_specialize=SIZES)
def backward_keys(
    q: View,
    k: View,
    v: View,
    dout: View,
    dk: View,
    dv: View,
    lse: tl.tensor,
    delta: tl.tensor,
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
) -> None:
    """Each key's results depend on no other key. Hidden keys may therefore compute NaN, and are zeroed at the end."""
    sizes = Sizes(batch, heads, q_len, k_len, lo, hi)
    kv_head = tl.program_id(0) % heads
    sequence, tile = locate(batching, sizes, tl.program_id(0) // heads, 1, KEYS, True)
    first = sequence.k_begin + tile * KEYS
    if first >= sequence.k_end:
        return
    keys = first + tl.arange(0, KEYS)
    owned = keys < sequence.k_end
    k_tile = load(k, sequence.batch, keys, kv_head, owned, DIM)  # [KEYS, DIM]
    v_tile = load(v, sequence.batch, keys, kv_head, owned, V_DIM)  # [KEYS, V_DIM]
    dk_tile = tl.zeros([KEYS, padded(DIM)], tl.float32)
    dv_tile = tl.zeros([KEYS, padded(V_DIM)], tl.float32)
    start, stop = queries_of(sequence, first, KEYS)
    for step in range(tl.cdiv(stop - start, ROWS) * GROUP):
        head = kv_head * GROUP + step % GROUP
        begin = start + step // GROUP * ROWS
        token = begin + tl.arange(0, ROWS)
        valid = token < stop
        index = (sequence.batch.to(tl.int64) * heads * GROUP + head) * q_len + token
        q_tile = load(q, sequence.batch, token, head, valid, DIM)  # [ROWS, DIM]
        dout_tile = load(dout, sequence.batch, token, head, valid, V_DIM)  # [ROWS, V_DIM]
        row_lse = tl.load(lse + index, valid, 0.0)
        row_delta = tl.load(delta + index, valid, 0.0)
        x, slope = scores(k_tile, q_tile, scoring, PRECISION)  # [KEYS, ROWS]
        dp = tl.dot(v_tile, tl.trans(dout_tile), input_precision=PRECISION)
        x = x * (scoring.scale * LOG2E) - row_lse[None, :] * LOG2E
        if on_edge(sequence.queries, first, first + KEYS, begin, ROWS):
            x = tl.where(visible(sequence.queries, keys[:, None], token[None, :]), x, HIDDEN)
        p = tl.exp2(x)
        kept = dropout(p, scoring, index[None, :], keys[:, None])
        dv_tile = tl.dot(kept.to(q_tile.dtype), dout_tile, dv_tile, input_precision=PRECISION)
        ds = p * (dropout(dp, scoring, index[None, :], keys[:, None]) - row_delta[None, :]) * slope
        dk_tile = tl.dot(ds.to(q_tile.dtype), q_tile, dk_tile, input_precision=PRECISION)
    begin, end = seen_keys(sequence)
    seen = unmasked(batching, sizes, sequence.batch, keys, (keys >= begin) & (keys < end))[:, None]
    store(dk, sequence.batch, keys, kv_head, owned, tl.where(seen, dk_tile * scoring.scale, 0.0), DIM)
    store(dv, sequence.batch, keys, kv_head, owned, tl.where(seen, dv_tile, 0.0), V_DIM)
