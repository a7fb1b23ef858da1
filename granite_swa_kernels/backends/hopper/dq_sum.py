"""The Triton kernels before and after `full_backward`, which sums dQ in float32."""

import triton
import triton.language as tl

from ..common.arguments import View
from ..common.softmax import LOG2E, NO_MAX, statistics

BLOCK = tl.constexpr(32)  # rows


@triton.jit
def shuffle_columns(x: tl.tensor) -> tl.tensor:
    """The float32 dQ's column order, which is its own inverse. In it, 16-byte stores have no bank conflicts."""
    return x.reshape([x.shape[0], x.shape[1] // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(x.shape)


@triton.jit
def _rows(heads: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This block's batch, head and tokens, and `batch * heads + head`."""
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch = (tile // tl.cdiv(q_len, BLOCK)).to(tl.int64)
    token = tile % tl.cdiv(q_len, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    return batch, head, token, batch * heads + head


@triton.jit
def _pointers(x: View, batch: tl.tensor, head: tl.tensor, token: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    row = batch * x.batch + head.to(tl.int64) * x.head + token.to(tl.int64) * x.token
    return x.data + tl.multiple_of(row, 8)[:, None] + tl.arange(0, DIM)


@triton.jit(do_not_specialize=["heads", "q_len"])
def begin_dq(
    out: View,
    dout: View,
    lse: tl.tensor,
    dlse: tl.tensor,
    stats: tl.tensor,
    dq_sum: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Writes each query's base-2 LSE and delta, and zeroes its sum."""
    batch, head, token, batch_head = _rows(heads, q_len)
    index = batch_head * q_len + token
    valid = token < q_len
    out_tile = tl.load(_pointers(out, batch, head, token, DIM), valid[:, None]).to(tl.float32)
    dout_tile = tl.load(_pointers(dout, batch, head, token, DIM), valid[:, None]).to(tl.float32)
    delta = tl.sum(tl.where(out_tile == 0, 0.0, out_tile * dout_tile), 1)  # packed rows in no sequence may hold NaN
    if dlse is not None:
        delta -= tl.load(dlse + index, valid)
    row_lse = tl.maximum(tl.load(lse + index, valid) * LOG2E, NO_MAX)
    tl.store(
        statistics(stats, batch_head, token, q_len)[:, None] + tl.arange(0, 2), tl.join(row_lse, delta), valid[:, None]
    )
    tl.store(dq_sum + index[:, None] * DIM + tl.arange(0, DIM), 0.0, valid[:, None])


@triton.jit(do_not_specialize=["heads", "q_len"])
def end_dq(
    dq_sum: tl.tensor, dq: View, scale: tl.tensor, heads: tl.tensor, q_len: tl.tensor, DIM: tl.constexpr
) -> None:
    batch, head, token, batch_head = _rows(heads, q_len)
    index = batch_head * q_len + token
    valid = (token < q_len)[:, None]
    tile = tl.load(dq_sum + index[:, None] * DIM + tl.arange(0, DIM), valid)
    tl.store(_pointers(dq, batch, head, token, DIM), shuffle_columns(tile * scale), valid)
