"""The Triton kernel after `full_backward`, which sums dQ in float32."""

import triton
import triton.language as tl

from ..common import rows
from ..common.arguments import View


@triton.jit
def shuffle_columns(x: tl.tensor) -> tl.tensor:
    """The float32 dQ's column order, which is its own inverse. In it, 16-byte stores have no bank conflicts."""
    return x.reshape([x.shape[0], x.shape[1] // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(x.shape)


@triton.jit(do_not_specialize=["heads", "q_len"])
def end_dq(
    dq_sum: tl.tensor, dq: View, scale: tl.tensor, heads: tl.tensor, q_len: tl.tensor, DIM: tl.constexpr
) -> None:
    tile = rows.tile(heads, q_len)
    at, mask = rows.pointers(dq, tile, DIM)
    tl.store(at, shuffle_columns(tl.load(dq_sum + tile.index[:, None] * DIM + tl.arange(0, DIM), mask) * scale), mask)
