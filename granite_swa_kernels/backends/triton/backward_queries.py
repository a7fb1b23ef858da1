"""The first backward kernel: dQ and `delta = rowsum(P * dP) - dlse`, one block for each tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import SIZES, View
from ..common.softmax import LOG2E, base2, statistics
from ..common.visibility import Batching, Sequence, Sizes, apply_mask
from .tiles import (
    Keys,
    Rows,
    Scoring,
    add_product,
    at_rows,
    dropout,
    load,
    load_keys,
    padded,
    query_tile,
    scores,
    steps,
    store,
    weights_from,
)


class Queries(NamedTuple):
    q: tl.tensor  # [ROWS, DIM]
    dout: tl.tensor  # [ROWS, V_DIM]
    lse: tl.tensor  # [ROWS], in base 2


class Weights(NamedTuple):
    p: tl.tensor  # [ROWS, KEYS]
    dp: tl.tensor  # [ROWS, KEYS]
    slope: tl.tensor


@triton.jit
def _weights(
    queries: Queries,
    keys: Keys,
    batching: Batching,
    sizes: Sizes,
    scoring: Scoring,
    sequence: Sequence,
    rows: Rows,
    PRECISION: tl.constexpr,
) -> Weights:
    x, slope = scores(queries.q, keys.k, scoring, PRECISION)
    dp = tl.dot(queries.dout, tl.trans(keys.v), input_precision=PRECISION)
    x = apply_mask(x, batching, sizes, sequence, rows.begin, rows.end, rows.token, keys.first, keys.column)
    lse = queries.lse[:, None]
    p = weights_from(x * (scoring.scale * LOG2E) - lse, lse, queries.q.dtype)
    return Weights(p, dropout(dp, scoring, rows.index[:, None], keys.first + keys.column[None, :]), slope)


@triton.jit
def _add_dq(
    dq: tl.tensor,
    weights: Weights,
    delta: tl.tensor,
    k_tile: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    ds = weights.p * (weights.dp - delta[:, None]) * weights.slope
    return add_product(dq, ds, k_tile, PRECISION)


@triton.jit(do_not_specialize=SIZES)
def backward_queries(
    q: View,
    k: View,
    v: View,
    out: View,
    dout: View,
    dq: View,
    lse: tl.tensor,
    dlse: tl.tensor,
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
    TAIL: tl.constexpr = 0,
) -> None:
    """With a `TAIL`, all the tile's keys fit in `KEYS + TAIL`. Its rows are then whole, and delta needs no `out`."""
    sizes = Sizes(batch, heads, q_len, k_len, lo, hi)
    sequence, rows = query_tile(batching, sizes, GROUP, ROWS)
    if rows.begin >= rows.end:
        return
    q_tile = load(at_rows(q, sequence, rows, DIM))  # [ROWS, DIM]
    at = at_rows(dout, sequence, rows, V_DIM)  # packed rows in no sequence see no key, and may hold NaN
    dout_tile = tl.load(at.pointers, tl.where(rows.start < rows.stop, at.mask, False), 0.0)  # [ROWS, V_DIM]
    row_lse = tl.load(lse + rows.index, rows.valid, 0.0)
    queries = Queries(q_tile, dout_tile, base2(row_lse, q_tile.dtype))
    delta = tl.where(row_lse == row_lse, 0.0, row_lse)  # the limit on the weights must not hide a NaN
    if dlse is not None:
        delta -= tl.load(dlse + rows.index, rows.valid, 0.0)
    pairs = statistics(stats, rows.batch_head, rows.token, q_len)[:, None] + tl.arange(0, 2)
    acc = tl.zeros([ROWS, padded(DIM)], tl.float32)
    if TAIL:
        body = load_keys(k, v, batching, sizes, sequence, rows, rows.start, KEYS, DIM, V_DIM)
        tail = load_keys(k, v, batching, sizes, sequence, rows, rows.start + KEYS, TAIL, DIM, V_DIM)
        of_body = _weights(queries, body, batching, sizes, scoring, sequence, rows, PRECISION)
        of_tail = _weights(queries, tail, batching, sizes, scoring, sequence, rows, PRECISION)
        delta += tl.sum(of_body.p * of_body.dp, 1) + tl.sum(of_tail.p * of_tail.dp, 1)
        tl.store(pairs, tl.join(queries.lse, delta), rows.valid[:, None])
        acc = _add_dq(_add_dq(acc, of_body, delta, body.k, PRECISION), of_tail, delta, tail.k, PRECISION)
    else:
        delta += tl.sum(load(at_rows(out, sequence, rows, V_DIM)).to(tl.float32) * dout_tile.to(tl.float32), 1)
        tl.store(pairs, tl.join(queries.lse, delta), rows.valid[:, None])
        for step in range(steps(rows.start, rows.stop, KEYS, 1)):
            keys = load_keys(k, v, batching, sizes, sequence, rows, rows.start + step * KEYS, KEYS, DIM, V_DIM)
            weights = _weights(queries, keys, batching, sizes, scoring, sequence, rows, PRECISION)
            acc = _add_dq(acc, weights, delta, keys.k, PRECISION)
    store(at_rows(dq, sequence, rows, DIM), acc * scoring.scale)
