"""The second backward kernel: dK and dV, one block for each tile of keys, summed over the head group in registers."""

import triton
import triton.language as tl

from ..common.arguments import SIZES, View
from ..common.softmax import LOG2E, statistics
from ..common.visibility import Batching, Sizes, locate, on_edge, queries_of, restrict, seen_keys, unmasked
from .tiles import Scoring, add_product, at_run, dropout, load, padded, scores, steps, store, weights_from


@triton.jit(do_not_specialize=SIZES)
def backward_keys(
    q: View,
    k: View,
    v: View,
    dout: View,
    dk: View,
    dv: View,
    stats: tl.tensor,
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
    owned = tl.arange(0, KEYS) < sequence.k_end - first
    k_tile = load(at_run(k, sequence, kv_head, first, owned, DIM))  # [KEYS, DIM]
    v_tile = load(at_run(v, sequence, kv_head, first, owned, V_DIM))  # [KEYS, V_DIM]
    dk_tile = tl.zeros([KEYS, padded(DIM)], tl.float32)
    dv_tile = tl.zeros([KEYS, padded(V_DIM)], tl.float32)
    start, stop = queries_of(sequence, first, KEYS)
    for step in range(steps(start, stop, ROWS, GROUP)):
        head = kv_head * GROUP + step % GROUP
        begin = start + step // GROUP * ROWS
        row = tl.arange(0, ROWS)
        valid = row < stop - begin
        batch_head = sequence.batch.to(tl.int64) * heads * GROUP + head
        index = batch_head * q_len + begin
        q_tile = load(at_run(q, sequence, head, begin, valid, DIM))  # [ROWS, DIM]
        dout_tile = load(at_run(dout, sequence, head, begin, valid, V_DIM))  # [ROWS, V_DIM]
        # Each pair twice: Triton would have every thread fetch all its columns of a load with few elements.
        twice = 2 * row[:, None, None] + tl.arange(0, 2)[:, None] + tl.zeros([2], tl.int32)
        pairs = statistics(stats, batch_head, begin, q_len) + twice.to(tl.uint32).to(tl.int64)
        row_lse, row_delta = tl.split(tl.split(tl.load(pairs, valid[:, None, None], 0.0))[0])
        x, slope = scores(k_tile, q_tile, scoring, PRECISION)  # [KEYS, ROWS]
        dp = tl.dot(v_tile, tl.trans(dout_tile), input_precision=PRECISION)
        x = x * (scoring.scale * LOG2E) - row_lse[None, :]
        if on_edge(sequence.queries, first, first + KEYS, begin, ROWS):
            x = restrict(x, sequence.queries, keys[:, None], begin, row[None, :])
        p = weights_from(x, row_lse[None, :], q_tile.dtype)
        kept = dropout(p, scoring, index + row[None, :], keys[:, None])
        dv_tile = add_product(dv_tile, kept, dout_tile, PRECISION)
        ds = p * (dropout(dp, scoring, index + row[None, :], keys[:, None]) - row_delta[None, :]) * slope
        dk_tile = add_product(dk_tile, ds, q_tile, PRECISION)
    owned = keys < sequence.k_end  # in another form than above, which would stay in registers through the loop
    begin, end = seen_keys(sequence)
    seen = unmasked(batching, sizes, sequence, keys, (keys >= begin) & (keys < end))[:, None]
    store(at_run(dk, sequence, kv_head, first, owned, DIM), tl.where(seen, dk_tile * scoring.scale, 0.0))
    store(at_run(dv, sequence, kv_head, first, owned, V_DIM), tl.where(seen, dv_tile, 0.0))
