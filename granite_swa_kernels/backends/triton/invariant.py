"""The order of arithmetic that makes a row's bits the same in every call: `batch_invariant=True`.

A key's place counts from its sequence's first visible key, the origin. Tiles of keys, and the fixed splits that they
form, start at multiples of their size from there. Each split is a softmax of its own, from nothing. The splits are
merged in ascending order, by whichever block or kernel has them, and the sink comes last. A tile or a split that a row
does not see changes none of its bits.

The kernels take the keys of a split as `SPLIT`. That is None by default, and `UNBOUNDED` for a window that is never
split. With it they compile without fusion, so the multiply-adds that are written out are the only ones.
"""

import triton
import triton.language as tl

from ..common.softmax import finish, rounded_product
from .tiles import Running


@triton.jit
def aligned(key: tl.tensor, origin: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first key of the tile or split that holds `key`. `SIZE` is a power of two."""
    return key - ((key - origin) & (SIZE - 1))


@triton.jit
def merged(total: Running, split: Running, v_scale: tl.tensor) -> Running:
    """Adds the next split, whose output is still to be multiplied by an FP8 cache's scale if that is given."""
    acc = split.acc if v_scale is None else split.acc * v_scale
    row_max = tl.maximum(total.row_max, split.row_max)
    decay, weight = tl.exp2(total.row_max - row_max), tl.exp2(split.row_max - row_max)
    row_sum = tl.fma(total.row_sum, decay, split.row_sum * weight)
    return Running(row_max, row_sum, tl.fma(total.acc, decay[:, None], acc * weight[:, None]))


@triton.jit
def finished(total: Running, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The output and the LSE. Unseen tiles can change the sign of a zero, which the product's `+ 0` drops."""
    factor, row_lse = finish(total.row_max, total.row_sum, sink)
    return rounded_product(total.acc, factor[:, None]), row_lse
