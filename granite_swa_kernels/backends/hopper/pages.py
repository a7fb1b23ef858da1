"""Loads K and V from the pages of a KV cache.

A tile starts at any token, so TMA cannot cut it into pages. Each thread of the producer starts `cp.async` copies
instead, and arrives on the stage's barrier when its own have landed. None waits for them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..common.visibility import Sequence, pages_of, seen_keys
from . import pipelines, tiles
from .compat import copy_load
from .pipelines import Pipeline, buffers
from .registers import here
from .tiles import Call, TileOrigin

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a warp reads whole cache lines
_ROWS = gl.constexpr(16)  # one for each thread


@gluon.constexpr_function
def writers(page_size: int | None) -> int:
    """The arrivals that fill a stage of keys."""
    return 1 if page_size is None else 128


@gluon.jit
def load(views: gl.tuple, pipeline: Pipeline, n: gl.tensor, origin: TileOrigin, call: Call, sequence: Sequence) -> None:
    """Fills item `n` with a tile of each view. Keys that the sequence does not see, or that have no page, are zero."""
    SIZE: gl.constexpr = pipeline.buffers[0].shape[1]
    DIM: gl.constexpr = pipeline.buffers[0].shape[2]
    sizes = tiles.sizes_of(call)
    begin, end = seen_keys(sequence)
    first = origin.first + gl.arange(0, _ROWS, gl.SliceLayout(1, _LAYOUT))
    column = gl.arange(0, DIM, gl.SliceLayout(0, _LAYOUT))
    pages: gl.tuple = ()
    for row in gl.static_range(0, SIZE, _ROWS):  # these loads pass while the stage is still in use
        wanted = (first + row - begin).to(gl.uint32) < (end - begin).to(gl.uint32)
        page = pages_of(call.batching, sizes, sequence, first + row, wanted, -1)
        pages += (page if page.dtype == gl.int32 else gl.maximum(page, -1).to(gl.int32),)
    full, stage = pipelines.acquire(pipeline, n), buffers(pipeline, n)
    for i in gl.static_range(len(views)):
        head, token, page_stride = here(views[i].head), here(views[i].token), here(views[i].batch)
        base = views[i].data + gl.multiple_of(origin.head.to(gl.int64) * head, 8) + column[None, :]
        for part in gl.static_range(SIZE // _ROWS):
            slot = ((first + part * _ROWS).to(gl.uint32) % gl.to_tensor(call.batching.PAGE).to(gl.uint32)).to(gl.int32)
            pointers = base + gl.multiple_of(slot.to(gl.int64) * token, 8)[:, None]
            pointers += gl.multiple_of(pages[part].to(gl.int64) * page_stride, 8)[:, None]
            copy_load(stage[i].slice(part * _ROWS, _ROWS), pointers, (pages[part] >= 0)[:, None])
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def landed(call: Call) -> None:
    """Follows a consumer's wait for keys. `wgmma` reads through another proxy than `cp.async` writes through."""
    if call.batching.table is not None:
        hopper.fence_async_shared()


@gluon.jit
def drain(call: Call) -> None:
    """The producer must outlive its copies."""
    if call.batching.table is not None:
        async_copy.commit_group()
        async_copy.wait_group(0)
