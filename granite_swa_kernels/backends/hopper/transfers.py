"""Moves tiles between global and shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ..common.arguments import View
from ..common.pieces import EXTRA
from ..common.softmax import finish
from ..common.visibility import Sequence, seen_keys, unmasked
from .compat import barrier, copy_load, tma_load, tma_store
from .registers import here, zero_from
from .tiles import ROWS, Call, TileOrigin, batch_head, columns_of, rows_of, scale_rows


class GlobalTensor(NamedTuple):
    """One tensor, by TMA descriptor for whole tiles and by pointer for ragged ones."""

    descriptor: tma.tensor_descriptor  # [batch, head, token, dim]
    view: View


@gluon.jit
def _pointers(x: View, origin: TileOrigin, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    zero = zero_from(
        origin.first + 1024
    )  # this path is rare: its offsets must not take registers in the loops around it
    stride = x.token + zero
    start = origin.batch.to(gl.int64) * (x.batch + zero) + origin.head.to(gl.int64) * (x.head + zero)
    start += origin.first.to(gl.int64) * stride
    return x.data + gl.multiple_of(start, 8) + gl.multiple_of((row + zero) * stride, 8)[:, None] + column[None, :]


@gluon.jit
def load(
    descriptors: gl.tuple,
    tiles: gl.tuple,
    origin: TileOrigin,
    full: gl.shared_memory_descriptor,
    MORE: gl.constexpr = 0,
) -> None:
    """Starts the load of a tile of each tensor. They complete on `full`, which also awaits `MORE` bytes.

    Rows outside the tensor are zero. Triton puts a barrier before the copies, so no warp still waits for these buffers
    when they are filled. One that did could miss its phase.
    """
    hopper.fence_async_shared()  # the consumers may have read these buffers with ordinary loads
    mbarrier.expect(full, len(tiles) * descriptors[0].block_type.nbytes + MORE)
    for i in gl.static_range(len(tiles)):
        tma_load(descriptors[i], [origin.batch, origin.head, origin.first, 0], full, tiles[i])


@gluon.jit
def load_only(
    descriptors: gl.tuple,
    views: gl.tuple,
    tiles: gl.tuple,
    origin: TileOrigin,
    full: gl.shared_memory_descriptor,
    call: Call,
    sequence: Sequence,
    OF_KEYS: gl.constexpr,
    MORE: gl.constexpr = 0,
) -> None:
    """As `load`, with zeros for the keys that the sequence does not see, or the queries that are not its own.

    Those may hold NaN, and TMA cannot leave out rows, so the warps copy such a tile and wait for it.
    """
    SIZE: gl.constexpr = tiles[0].shape[0]
    DIM: gl.constexpr = tiles[0].shape[1]
    if OF_KEYS:
        begin, end = seen_keys(sequence)
    else:
        begin, end = sequence.queries.begin, sequence.queries.end
    outside = (origin.first + SIZE <= begin) | (origin.first >= end)
    whole = (gl.maximum(origin.first, 0) >= begin) & (gl.minimum(origin.first + SIZE, descriptors[0].shape[2]) <= end)
    if OF_KEYS:
        whole &= ~sequence.holes
    if outside | whole:
        load(
            descriptors,
            tiles,
            TileOrigin(origin.batch, origin.head, gl.where(outside, -SIZE, origin.first)),
            full,
            MORE,
        )
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2] if SIZE >= ROWS else [8, 4], [4, 1], [1, 0])
        row = gl.arange(0, SIZE, gl.SliceLayout(1, layout))
        column = gl.arange(0, DIM, gl.SliceLayout(0, layout))
        wanted = (row >= begin - origin.first) & (row < end - origin.first)
        if OF_KEYS:
            wanted = unmasked(call.batching, call.sizes, sequence, origin.first + row, wanted)
        for i in gl.static_range(len(tiles)):
            copy_load(tiles[i], _pointers(views[i], origin, row, column), wanted[:, None])
        async_copy.commit_group()
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        mbarrier.expect(full, MORE)


@gluon.jit
def store_directly(view: View, x: gl.tensor, origin: TileOrigin, end: gl.tensor) -> None:
    row = rows_of(x.shape[1])
    gl.store(_pointers(view, origin, row, columns_of(x.shape[1])), x, (row < end - origin.first)[:, None])


@gluon.jit
def store_rows(
    view: View, staged: gl.shared_memory_descriptor, origin: TileOrigin, begin: gl.tensor, end: gl.tensor
) -> None:
    """Stores the tokens in `[begin, end)` of 16 in shared memory. TMA cannot leave out rows."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, 16, gl.SliceLayout(1, layout))
    wanted = (row >= begin - origin.first) & (row < end - origin.first)
    pointers = _pointers(view, origin, row, gl.arange(0, 64, gl.SliceLayout(0, layout)))
    DIM: gl.constexpr = staged.shape[1]
    for first in gl.static_range(0, DIM, 64):
        gl.store(pointers + first, staged.slice(first, 64, 1).load(layout), wanted[:, None])


@gluon.jit
def stage(staging: gl.shared_memory_descriptor, x: gl.tensor) -> None:
    """Puts `x` where TMA can read it, once TMA has read what was there."""
    tma.store_wait(0)
    barrier()
    staging.store(x)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def store(
    tensor: GlobalTensor, staging: gl.shared_memory_descriptor, x: gl.tensor, origin: TileOrigin, end: gl.tensor
) -> None:
    """Stores the rows before `end`. The warpgroup must end with `registers.leave`."""
    x = x.to(staging.dtype)
    if gl.minimum(origin.first + ROWS, tensor.descriptor.shape[2]) <= end:
        stage(staging, x)
        tma_store(tensor.descriptor, [origin.batch, origin.head, origin.first, 0], staging)
    else:
        store_directly(tensor.view, x, origin, end)


@gluon.jit
def store_results(
    out: GlobalTensor,
    lse: gl.tensor,
    staging: gl.shared_memory_descriptor,
    acc: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    sink: gl.tensor,
    call: Call,
    origin: TileOrigin,
    end: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    factor, row_lse = finish(row_max, row_sum, sink)
    row = gl.arange(0, ROWS, row_max.type.layout)
    lse += batch_head(call, origin, GROUP) * here(call.sizes.q_len)  # as in `sizes_of`
    gl.store(lse + origin.first + row, row_lse, row < end - origin.first)
    store(out, staging, scale_rows(acc, factor), origin, end)


@gluon.jit
def store_partial(
    partials: gl.tensor, first: gl.tensor, count: gl.tensor, acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor
) -> None:
    """Stores `count` rows of an unfinished softmax for the merge, from row `first` of the partial results."""
    DIM: gl.constexpr = acc.shape[1]
    row = rows_of(DIM)
    at = gl.multiple_of((first + row) * (DIM + EXTRA), EXTRA)
    gl.store(partials + at[:, None] + columns_of(DIM)[None, :], acc, (row < count)[:, None])
    row = gl.arange(0, ROWS, row_max.type.layout)
    at = partials + (first + row) * (DIM + EXTRA) + DIM
    gl.store(at, row_max, row < count)
    gl.store(at + 1, row_sum, row < count)
