"""The small sums beside the attention kernels: where a key mask's visible keys lie, and the sinks' gradient."""

import triton
import triton.language as tl

from .softmax import HIDDEN, LOG2E, NO_MAX, at_most_one, load_sinks, statistics


@triton.jit(do_not_specialize=["k_len"])
def mask_spans(key_mask: tl.tensor, spans: tl.tensor, k_len: tl.tensor) -> None:
    """For each row of the mask: its first visible slot, one past its last, and whether any between them is hidden.

    Without holes, padding only shortens a sequence's range of keys, and the attention loops never read the mask.
    """
    BLOCK: tl.constexpr = 4096
    batch = tl.program_id(0).to(tl.int64)
    begin = tl.zeros([BLOCK], tl.int32) + k_len
    end = tl.zeros([BLOCK], tl.int32)
    count = tl.zeros([BLOCK], tl.int32)
    for first in range(0, k_len, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        shown = tl.load(key_mask + batch * k_len + keys, keys < k_len, 0) != 0
        begin = tl.where(shown, tl.minimum(begin, keys), begin)
        end = tl.where(shown, keys + 1, end)
        count += shown.to(tl.int32)
    stop = tl.max(end)
    start = tl.minimum(tl.min(begin), stop)
    tl.store(spans + 3 * batch, start)
    tl.store(spans + 3 * batch + 1, stop)
    tl.store(spans + 3 * batch + 2, (tl.sum(count) < stop - start).to(tl.int32))


@triton.jit(do_not_specialize=["rows", "q_len"])
def sink_gradient(sinks: tl.tensor, stats: tl.tensor, dsinks: tl.tensor, rows: tl.tensor, q_len: tl.tensor) -> None:
    """One block a head: `-sum(exp(sink - lse) * delta)` over its `rows` queries, in a fixed order."""
    BLOCK: tl.constexpr = 16384
    head, heads = tl.program_id(0), tl.num_programs(0)
    sink = load_sinks(sinks, head)
    # A finite sink is rounded and bounded as the LSE is. The bounds also keep the product out of the subtraction below.
    sink = tl.where(sink == HIDDEN, sink, tl.minimum(tl.maximum(sink * LOG2E, NO_MAX), -NO_MAX))
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        at = statistics(stats, (row // q_len * heads + head).to(tl.int64), row % q_len, q_len)
        lse, delta = tl.split(tl.load(at[:, None] + tl.arange(0, 2), (row < rows)[:, None], 0.0))
        total -= tl.where(row < rows, at_most_one(tl.exp2(sink - tl.minimum(lse, -NO_MAX))) * delta, 0.0)
    tl.store(dsinks + head, tl.sum(total))
