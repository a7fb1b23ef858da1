"""Passes buffers in shared memory from one warpgroup to another.

Both sides count the items that they have passed. Item `n` uses stage `n % stages`, so the count is the whole state.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .compat import barrier
from .registers import uniform

K, V = gl.constexpr(0), gl.constexpr(1)  # the buffers of a pipeline of keys
_WORDS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Pipeline(NamedTuple):
    buffers: gl.tuple  # each [stages, ...]; an item has one stage of each
    full: gl.shared_memory_descriptor  # [stages, 1]
    empty: gl.shared_memory_descriptor


@gluon.jit
def new(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr, buffers: gl.tuple) -> Pipeline:
    """An item is full after `WRITERS` arrivals, and its stage is free again after `READERS` releases."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=WRITERS)
        mbarrier.init(empty.index(stage), count=READERS)
    return Pipeline(buffers, full, empty)


@gluon.jit
def slot(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    if stages.shape[0] == 1:  # 0, but not a constant, whose addresses would all be kept in registers
        index = n.to(gl.uint32) >> 31
    else:
        index = n.to(gl.uint32) % stages.shape[0]
    return stages.index(index.to(gl.int32))


@gluon.jit
def buffer(pipeline: Pipeline, n: gl.tensor, WHICH: gl.constexpr = 0) -> gl.shared_memory_descriptor:
    return slot(pipeline.buffers[WHICH], n)


@gluon.jit
def buffers(pipeline: Pipeline, n: gl.tensor) -> gl.tuple:
    return [slot(x, n) for x in pipeline.buffers]


@gluon.jit
def _phase(pipeline: Pipeline, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // pipeline.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def acquire(pipeline: Pipeline, n: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits until item `n` may be written. Returns the barrier to arrive on when it has been."""
    mbarrier.wait(slot(pipeline.empty, n), _phase(pipeline, n) ^ 1)
    return slot(pipeline.full, n)


@gluon.jit
def arrive(at: gl.shared_memory_descriptor) -> None:
    """One thread arrives for its warpgroup, once all four warps are here."""
    barrier()
    mbarrier.arrive(at)


@gluon.jit
def wait(pipeline: Pipeline, n: gl.tensor) -> None:
    mbarrier.wait(slot(pipeline.full, n), _phase(pipeline, n))


@gluon.jit
def hold(pipeline: Pipeline, n: gl.tensor) -> None:
    """Waits again for an item in use. Its branch keeps ptxas from lifting a wait for a matmul over the work before."""
    wait(pipeline, n)


@gluon.jit
def release(pipeline: Pipeline, n: gl.tensor) -> None:
    arrive(slot(pipeline.empty, n))


@gluon.jit
def slide(pipeline: Pipeline, n: gl.tensor, fresh: gl.tensor, HELD: gl.constexpr) -> gl.tensor:
    """Takes `fresh` items from number `n`, and releases all but the last `HELD`. Returns the new count."""
    for _item in range(fresh):
        if n >= HELD:
            release(pipeline, n - HELD)
        wait(pipeline, n)
        n += 1
    return n


@gluon.jit
def new_words(DTYPE: gl.constexpr, STAGES: gl.constexpr, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [STAGES, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def new_records(STAGES: gl.constexpr, READERS: gl.constexpr, FIELDS: gl.constexpr) -> Pipeline:
    """For integers that the producer works out, so that the consumers need not."""
    return new(STAGES, 1, READERS, (new_words(gl.int32, STAGES, FIELDS),))


@gluon.jit
def post(records: Pipeline, n: gl.tensor, values: gl.tuple) -> None:
    """Publishes the leading fields of record `n`. The others are 0."""
    # The `uniform` zero keeps the tests of `field` from being hoisted into predicates.
    field = gl.arange(0, records.buffers[0].shape[1], _WORDS) + uniform(gl.to_tensor(0))
    record = gl.zeros_like(field)
    for i in gl.static_range(len(values)):
        record = gl.where(field == i, values[i].to(gl.int32), record)
    full = acquire(records, n)
    buffer(records, n).store(record)
    arrive(full)


@gluon.jit
def fields(records: Pipeline, n: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Only those that are used get loaded."""
    record = buffer(records, n)
    values: gl.tuple = ()
    for i in gl.static_range(FIRST, FIRST + COUNT):
        values += (gl.sum(record.slice(i, 1, 0).load(_WORDS), 0),)
    return values
