"""The softmax with a sink, and its gradient, on tiles of either language."""

import math

import triton
import triton.language as tl

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
HIDDEN = tl.constexpr(-math.inf)  # the score of a key that is not visible
NO_MAX = tl.constexpr(-1e38)  # a row's maximum before it has seen a key; finite, so that differences are not NaN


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
    row_max *= LN2
    top = tl.maximum(row_max, sink)
    share = tl.exp2((row_max - top) * LOG2E)
    row_sum = row_sum * share + tl.exp2((-top + sink) * LOG2E)  # a missing sink is a constant, so comes second
    return tl.where(row_sum == 0, 0.0, share / row_sum), tl.where(row_sum == 0, sink, top + tl.log2(row_sum) * LN2)
