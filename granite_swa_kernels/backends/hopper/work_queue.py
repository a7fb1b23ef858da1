"""How the full kernels share out their work.

An item is one tile of one head of one sequence. A block starts on the item with its own number, and draws the next from
a counter when it is free. Only the producer works out what an item is: it skips an empty one, and posts the others.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.visibility import Band, Sequence, tile_count
from . import pipelines, registers, tiles
from .pipelines import Pipeline
from .tiles import Call

FIELDS = gl.constexpr(32)


class Queue(NamedTuple):
    counter: gl.tensor  # in global memory, zero at launch
    posted: Pipeline  # [FIELDS]


@gluon.jit
def new(counter: gl.tensor, READERS: gl.constexpr) -> Queue:
    return Queue(counter, pipelines.new_records(2, READERS, FIELDS))


@gluon.jit
def item_count(call: Call, heads: gl.tensor, TILE: gl.constexpr, OF_KEYS: gl.constexpr) -> gl.tensor:
    sizes = tiles.sizes_of(call)
    return tile_count(call.batching, sizes, sizes.k_len if OF_KEYS else sizes.q_len, 1, TILE) * heads


@gluon.jit
def draw(queue: Queue) -> gl.tensor:
    """What follows from a `uniform` item stays out of the threads' own registers."""
    return registers.uniform(gl.num_programs(0) + gl.atomic_add(queue.counter, 1, sem="relaxed"))


@gluon.jit
def post(queue: Queue, n: gl.tensor, sequence: Sequence, fields: gl.tuple) -> None:
    """Publishes the block's item `n`."""
    keys, queries = sequence.keys, sequence.queries
    record = gl.to_tensor(1), sequence.batch, queries.begin, queries.end, sequence.k_begin, sequence.k_end
    pipelines.post(queue.posted, n, record + (keys.lo, keys.hi, keys.begin, keys.end, sequence.holes) + fields)


@gluon.jit
def close(queue: Queue, n: gl.tensor) -> None:
    pipelines.post(queue.posted, n, ())


@gluon.jit
def reaches(queue: Queue, n: gl.tensor) -> gl.tensor:
    """Waits for the block's item `n`, and tells whether it has one."""
    pipelines.wait(queue.posted, n)
    return registers.uniform(pipelines.fields(queue.posted, n, 0, 1)[0]) != 0


@gluon.jit
def receive(queue: Queue, n: gl.tensor, call: Call, COUNT: gl.constexpr) -> tuple[Sequence, gl.tuple]:
    """What `post` was given. Whatever all sequences share comes from the arguments, and so takes no register."""
    batching, sizes = call.batching, tiles.sizes_of(call)
    CACHED: gl.constexpr = batching.chunks is not None
    RAGGED: gl.constexpr = batching.cu_q is not None or CACHED
    zero = gl.to_tensor(0)
    q_begin, q_end, k_begin, k_end = _read(queue, n, 2, 4) if RAGGED else (zero, sizes.q_len, zero, sizes.k_len)
    lo, hi = _read(queue, n, 6, 2) if RAGGED or batching.q_offsets is not None else (sizes.lo, sizes.hi)
    begin, end = _read(queue, n, 8, 2) if RAGGED or batching.spans is not None else (k_begin, k_end)
    holes = _read(queue, n, 10, 1)[0] if batching.spans is not None or CACHED else zero
    batch = zero if RAGGED and not CACHED else _read(queue, n, 1, 1)[0]
    fields = _read(queue, n, 11, COUNT)
    pipelines.release(queue.posted, n)
    keys, queries = Band(lo, hi, begin, end), Band(1 - hi, 1 - lo, q_begin, q_end)
    return Sequence(batch, k_begin, k_end, keys, queries, holes != 0), fields


@gluon.jit
def _read(queue: Queue, n: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Made `uniform`, as in `draw`."""
    return [registers.uniform(x) for x in pipelines.fields(queue.posted, n, FIRST, COUNT)]
