"""Passes over the rows of `out`, for backward kernels that need each query's delta before they start."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .arguments import View
from .softmax import HUGE, NO_MAX, base2, statistics

BLOCK = tl.constexpr(32)  # rows


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    batch_head: tl.tensor  # batch * heads + head
    token: tl.tensor  # [BLOCK]
    valid: tl.tensor
    index: tl.tensor  # into the LSE


def blocks(lse: Tensor) -> int:
    return lse.numel() // lse.shape[-1] * -(-lse.shape[-1] // BLOCK.value)


@triton.jit
def tile(heads: tl.tensor, q_len: tl.tensor) -> Tile:
    """This block's rows. Heads vary fastest, so that neighbouring blocks touch neighbouring memory."""
    head, number = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch = (number // tl.cdiv(q_len, BLOCK)).to(tl.int64)
    token = number % tl.cdiv(q_len, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    return Tile(batch, head, batch * heads + head, token, token < q_len, (batch * heads + head) * q_len + token)


@triton.jit
def pointers(x: View, rows: Tile, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`[BLOCK, DIM]`, widened to a power of two, and their mask."""
    row = rows.batch * x.batch + rows.head.to(tl.int64) * x.head + rows.token.to(tl.int64) * x.token
    column = tl.arange(0, triton.next_power_of_2(DIM))
    return x.data + tl.multiple_of(row, 8)[:, None] + column, rows.valid[:, None] & (column < DIM)


@triton.jit(do_not_specialize=["heads", "q_len"])
def row_statistics(
    out: View,
    dout: View,
    lse: tl.tensor,
    dlse: tl.tensor,
    stats: tl.tensor,
    dq_sum: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    DIM: tl.constexpr,
    words: tl.tensor = None,
) -> None:
    """Writes each query's base-2 LSE and delta. If given, `dq_sum` is zeroed, and a huge LSE sets `words[1]`."""
    rows = tile(heads, q_len)
    at, mask = pointers(out, rows, DIM)
    out_tile = tl.load(at, mask, 0.0).to(tl.float32)
    dout_tile = tl.load(pointers(dout, rows, DIM)[0], mask, 0.0).to(tl.float32)
    delta = tl.sum(tl.where(out_tile == 0, 0.0, out_tile * dout_tile), 1)  # packed rows in no sequence may hold NaN
    if dlse is not None:
        delta -= tl.load(dlse + rows.index, rows.valid)
    row_lse = base2(tl.load(lse + rows.index, rows.valid), out.data.dtype.element_ty)
    pairs = statistics(stats, rows.batch_head, rows.token, q_len)[:, None] + tl.arange(0, 2)
    tl.store(pairs, tl.join(row_lse, delta), rows.valid[:, None])
    if words is not None:
        tl.store(words + 1 + 0 * rows.token, 1, rows.valid & (tl.abs(row_lse) >= HUGE) & (row_lse > NO_MAX))
    if dq_sum is not None:
        tl.store(dq_sum + rows.index[:, None] * DIM + tl.arange(0, DIM), 0.0, mask)
