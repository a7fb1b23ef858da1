"""The softmax with a sink, and its gradient, on tiles of either language.

A row's maximum and its LSE are rounded, and a fused `x * scale - maximum` keeps that error as the exponent of the
largest weight. At logits of 1e6 the weight is then off by 4%, and from 1e9 it overflows. So the forward pass rounds
each product as the maximum was, and the backward pass takes a huge LSE a little too low and limits the weights to 1.
"""

import math

import triton
import triton.language as tl

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
HIDDEN = tl.constexpr(-math.inf)  # the score of a key that is not visible
NO_MAX = tl.constexpr(-1e38)  # a row's maximum before it has seen a key; finite, so that differences are not NaN
HUGE = tl.constexpr(512.0)  # below this, in base 2, the error of a maximum or an LSE is lost in a 16-bit weight
SLACK = tl.constexpr(2.0**-21)  # relative to an LSE, more than all its roundings


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """No compiler can fuse this into a sum."""
    return tl.fma(a, b, 0.0)


@triton.jit
def base2(lse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The LSE as the backward pass of `dtype` inputs subtracts it. In float32 the slack would show."""
    lse *= LOG2E
    if dtype != tl.float32:
        lse *= tl.where(tl.abs(lse) < HUGE, 1.0, tl.where(lse > 0, 1 - SLACK, 1 + SLACK))
    return tl.maximum(lse, NO_MAX)


@triton.jit
def at_most_one(p: tl.tensor) -> tl.tensor:
    return tl.minimum(p, 1.0, tl.PropagateNan.ALL)


@triton.jit
def load_sinks(sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    return HIDDEN if sinks is None else tl.load(sinks + head).to(tl.float32)


@triton.jit
def statistics(stats: tl.tensor, batch_head: tl.tensor, token: tl.tensor, q_len: tl.tensor) -> tl.tensor:
    """Where the backward pass keeps a query's base-2 LSE and, next to it, its delta.

    `batch_head` is `batch * heads + head`. Each one's row starts at a multiple of 16 bytes, as TMA needs.
    """
    return stats + 2 * (batch_head * (q_len + q_len % 2) + token)


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds the sink to rows whose keys weigh `row_sum * 2 ** row_max`. Returns the factor for the output, and the LSE.

    The sink comes last so that a large one does not push the weights below what fp16 can hold.
    """
    row_max = rounded_product(row_max, LN2)
    top = tl.maximum(row_max, sink)
    share = tl.exp2((row_max - top) * LOG2E)
    row_sum = row_sum * share + tl.exp2((-top + sink) * LOG2E)  # a missing sink is a constant, so comes second
    return tl.where(row_sum == 0, 0.0, share / row_sum), tl.where(row_sum == 0, sink, top + tl.log2(row_sum) * LN2)
