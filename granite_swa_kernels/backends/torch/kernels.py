"""The sinks' two passes on a GPU. Each reads `out` once."""

import triton
import triton.language as tl
from torch import Tensor

from ..common import arguments, rows
from ..common.arguments import View, view
from ..common.launching import launch
from ..common.softmax import HIDDEN, LOG2E, NO_MAX, finish, load_sinks
from ..recording import contiguous


@triton.jit(do_not_specialize=["heads", "q_len"])
def fold_rows(
    out: View, lse: tl.tensor, sinks: tl.tensor, heads: tl.tensor, q_len: tl.tensor, DIM: tl.constexpr
) -> None:
    tile = rows.tile(heads, q_len)
    at, mask = rows.pointers(out, tile, DIM)
    plain = tl.load(lse + tile.index, tile.valid, 0.0)
    empty = tl.abs(plain) == -HIDDEN  # FlashAttention marks a row with no key by +inf
    sink = load_sinks(sinks, tile.head)
    factor, row_lse = finish(tl.where(empty, NO_MAX, plain * LOG2E), tl.where(empty, 0.0, 1.0 + 0 * plain), sink)
    if sinks is not None:
        tl.store(at, tl.load(at, mask).to(tl.float32) * factor[:, None], mask)
    tl.debug_barrier()  # several warps may read an LSE, and one overwrites it
    tl.store(lse + tile.index, row_lse, tile.valid)


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    rows_of_out = view(out)
    assert rows_of_out.data is out
    launch(fold_rows, rows.blocks(lse), rows_of_out, lse, contiguous(sinks), *lse.shape[-2:], out.shape[-1])


def sink_gradient(out: Tensor, lse: Tensor, dout: Tensor, sinks: Tensor, dsinks: Tensor) -> None:
    stats = arguments.empty_statistics(lse)
    sizes = *lse.shape[-2:], out.shape[-1]
    launch(rows.row_statistics, rows.blocks(lse), view(out), view(dout), lse, None, stats, None, *sizes)
    arguments.launch_sink_gradient(sinks, lse, stats, dsinks)
