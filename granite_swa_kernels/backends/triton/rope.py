"""RoPE of q and k in one launch, which reads and writes each of their bytes once."""

import triton
import triton.language as tl

from ..common.arguments import View

TILE = 2048  # pairs of elements that a block turns: two 16-byte accesses a thread in each half of a 16-bit row


@triton.jit
def _row(x: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The offsets of rows of `x`. `view` has made its strides multiples of 8."""
    return tl.multiple_of(batch.to(tl.int64) * x.batch + token.to(tl.int64) * x.token + head.to(tl.int64) * x.head, 8)


@triton.jit(do_not_specialize=["tokens", "length"])
def rotate_rows(
    q: View,
    k: View,
    cos: View,
    sin: View,
    q_out: tl.tensor,
    k_out: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    sign: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token, q's heads and then k's. So every tile is full whatever the head counts."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    flat, head = row // (Q_HEADS + K_HEADS), row % (Q_HEADS + K_HEADS)
    batch, token = flat // length, flat % length
    of_q, k_head = head < Q_HEADS, head - Q_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    valid = (flat < tokens)[:, None] & (column < PAIRS)  # [ROWS, COLUMNS]

    source = tl.where(of_q, q.data + _row(q, batch, token, head), k.data + _row(k, batch, token, k_head))
    source = tl.multiple_of(source, 16)[:, None] + column
    x = tl.load(source, valid).to(tl.float32)
    y = tl.load(source + PAIRS, valid).to(tl.float32)
    c = tl.load(cos.data + _row(cos, batch, token, 0 * head)[:, None] + column, valid).to(tl.float32)
    s = tl.load(sin.data + _row(sin, batch, token, 0 * head)[:, None] + column, valid).to(tl.float32) * sign

    wide = flat.to(tl.int64)
    target = tl.where(of_q, q_out + (wide * Q_HEADS + head) * 2 * PAIRS, k_out + (wide * K_HEADS + k_head) * 2 * PAIRS)
    target = tl.multiple_of(target, 16)[:, None] + column
    tl.store(target, x * c - y * s, valid)
    tl.store(target + PAIRS, y * c + x * s, valid)
