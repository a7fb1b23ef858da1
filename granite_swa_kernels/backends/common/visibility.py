"""Which keys a query sees, and which tiles a block must therefore visit. Every kernel takes both from here.

Nothing here makes a tensor, so Triton and Gluon kernels can both call it. Positions are indices along the token axis
of q or k, also for packed input.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import problem
from . import chunks, pieces
from .softmax import HIDDEN

MAX_OFFSET = tl.constexpr(problem.MAX_OFFSET)


class Sizes(NamedTuple):
    """A launch's run-time sizes. At offset 0, query `i` sees key `j` if `lo <= j - i < hi`."""

    batch: tl.tensor  # the number of sequences
    heads: tl.tensor  # of k and v
    q_len: tl.tensor
    k_len: tl.tensor
    lo: tl.tensor
    hi: tl.tensor


class Batching(NamedTuple):
    """Pointers to what makes one sequence differ from the next. Each may be None."""

    key_mask: tl.tensor  # [B, Sk]
    spans: tl.tensor  # [B, 3], from `mask_spans`
    q_offsets: tl.tensor  # [B]
    cu_q: tl.tensor  # [N + 1]
    cu_k: tl.tensor
    # On a KV cache, where each sequence has `k_len` slots and counts its positions from 0:
    chunks: tl.tensor = None  # the work, from `chunks.py`
    table: tl.tensor = None  # [B, k_len // PAGE]
    PAGE: tl.constexpr = None


class Band(NamedTuple):
    """Position `i` on one axis meets `j` on the other if `lo <= j - i < hi` and `begin <= j < end`."""

    lo: tl.tensor
    hi: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Sequence(NamedTuple):
    batch: tl.tensor  # its index on the batch axis of k: 0 if packed, unless on a cache
    k_begin: tl.tensor  # its key slots, hidden or not
    k_end: tl.tensor  # `pieces.BAD` on a cache, if the results are to be NaN
    keys: Band  # the keys of a query. `begin` and `end` leave out padding.
    queries: Band  # the queries of a key. `begin` and `end` are the sequence's own.
    holes: tl.tensor  # whether the key mask or an absent page hides slots between `keys.begin` and `keys.end`


@triton.jit
def bounds(band: Band, i: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range that position `i` meets. It may be empty, but is never reversed."""
    start = tl.minimum(tl.maximum(i + band.lo, band.begin), band.end)
    return start, tl.maximum(tl.minimum(i + band.hi, band.end), start)


@triton.jit
def reach(band: Band, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range that any of the positions `[begin, end)` meets."""
    start = bounds(band, begin)[0]
    return start, tl.where(begin < end, bounds(band, end - 1)[1], start)


@triton.jit
def on_edge(band: Band, begin: tl.tensor, end: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Whether some position in `[begin, end)` misses part of `[first, first + SIZE)`, so that the tile needs a mask."""
    return (first < bounds(band, end - 1)[0]) | (first + SIZE > bounds(band, begin)[1])


@triton.jit
def restrict(
    x: tl.tensor, band: Band, i: tl.tensor, first: tl.tensor, column: tl.tensor, shown: tl.tensor = None
) -> tl.tensor:
    """The tile `x`, with -inf where `i` does not meet `first + column`. A row that is not `shown` meets nothing.

    The test is in floats, by the distance from the range's middle: with comparisons ptxas runs out of predicates and
    doubles the cost. In a tensor-core tile, bits 1 and 2 of the column are the thread's own and the others are known
    when compiling, so splitting them keeps the columns out of registers.
    """
    start, stop = bounds(band, i)
    start = tl.minimum(tl.maximum(start - first, 0), x.shape[1])
    stop = tl.minimum(tl.maximum(stop - first, 0), x.shape[1])
    if shown is not None:
        stop = tl.where(shown, stop, start)
    distance = (2 * (column & 6) - start - stop) * 0.5 + ((column & ~6) + 0.5)
    return tl.minimum(x, (tl.abs(distance) - (stop - start) * 0.5) * HIDDEN)


@triton.jit
def unmasked(batching: Batching, sizes: Sizes, sequence: Sequence, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """`wanted`, less the key mask's holes. Reads the mask only if there are any, and only where `wanted`."""
    if batching.key_mask is not None:
        row = batching.key_mask + sequence.batch.to(tl.int64) * sizes.k_len
        wanted &= tl.load(row + keys, tl.where(sequence.holes, wanted, False), 1) != 0
    if batching.table is not None:
        wanted &= pages_of(batching, sizes, sequence, keys, tl.where(sequence.holes, wanted, False), 0) >= 0
    return wanted


@triton.jit
def pages_of(
    batching: Batching, sizes: Sizes, sequence: Sequence, keys: tl.tensor, wanted: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    row = batching.table + sequence.batch.to(tl.int64) * (sizes.k_len // batching.PAGE)
    return tl.load(row + keys.to(tl.uint32) // tl.cast(batching.PAGE, tl.uint32), wanted, other)


@triton.jit
def poisoned(sink: tl.tensor, batching: Batching, sequence: Sequence) -> tl.tensor:
    """A sink of NaN makes a bad sequence's results NaN."""
    if batching.chunks is not None:
        sink = tl.where(sequence.k_end == pieces.BAD, float("nan"), sink)
    return sink


@triton.jit
def apply_mask(
    x: tl.tensor,
    batching: Batching,
    sizes: Sizes,
    sequence: Sequence,
    begin: tl.tensor,
    end: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Masks the scores `x` of the queries `token`, all in `[begin, end)`, against the keys `first + column`.

    A tile that is on no edge and has no holes costs one branch.
    """
    if on_edge(sequence.keys, begin, end, first, x.shape[1]):
        x = restrict(x, sequence.keys, token[:, None], first, column[None, :])
    if (batching.key_mask is not None or batching.table is not None) and sequence.holes:
        keys = first + column
        x = tl.where(
            unmasked(batching, sizes, sequence, keys, (keys >= 0) & (keys < sequence.k_end))[None, :], x, HIDDEN
        )
    return x


@triton.jit
def _boundary(cu: tl.tensor, index: tl.tensor, count: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Where packed segment `index` starts. Segments 0 and `count + 1` are the rows before and after all sequences."""
    entry = tl.load(cu + tl.minimum(tl.maximum(index - 1, 0), count))
    entry = tl.minimum(tl.maximum(entry, 0), total).to(tl.int32)
    return tl.where(index == 0, 0, tl.where(index > count + 1, total, entry))


@triton.jit
def tile_count(
    batching: Batching, sizes: Sizes, length: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The number of tile indices that `locate` takes."""
    if batching.chunks is not None:
        count = tl.load(batching.chunks)
    elif batching.cu_q is not None:
        count = length * GROUP // TILE + sizes.batch + 2
    else:
        count = (length * GROUP + TILE - 1) // TILE * sizes.batch
    return count


@triton.jit
def cached_sequence(request: pieces.Request, sizes: Sizes, holes: tl.tensor, part: tl.tuple = None) -> Sequence:
    """`part` is a range of positions, outside which no key is seen."""
    zero, end = request.end * 0, tl.maximum(request.end, 0)
    start, stop = (zero, end) if part is None else part
    lo, hi = sizes.lo + end - request.q_end, sizes.hi + end - request.q_end
    keys, queries = Band(lo, hi, start, stop), Band(1 - hi, 1 - lo, request.q_begin, request.q_end)
    return Sequence(request.batch, zero, request.end, keys, queries, (zero + holes) != 0)


@triton.jit
def locate(
    batching: Batching, sizes: Sizes, index: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr, OF_KEYS: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    """The sequence that tile `index` belongs to, and the tile's number within it.

    Tiles hold `TILE` rows, `GROUP` for each query, or for each key if `OF_KEYS`.
    """
    if batching.chunks is None:
        sequence, tile = _work_out(batching, sizes, index, GROUP, TILE, OF_KEYS)
    else:
        chunk = chunks.read(batching.chunks, index)
        sequence, tile = cached_sequence(chunk.request, sizes, chunk.holes, (chunk.start, chunk.stop)), chunk.tile
    return sequence, tile


@triton.jit
def _work_out(
    batching: Batching, sizes: Sizes, index: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr, OF_KEYS: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    """Packed segment `s`, from row `r`, owns the indices from `r // TILE + s`. That needs no table and no longest
    length, and wastes at most one index a segment: a tile that lies past the segment's end.
    """
    length = sizes.k_len if OF_KEYS else sizes.q_len
    zero = index * 0
    if batching.cu_q is not None:
        cu = batching.cu_k if OF_KEYS else batching.cu_q
        segment, beyond, first = zero, sizes.batch + 2, zero
        while beyond - segment > 1:
            middle = (segment + beyond) // 2
            start = _boundary(cu, middle, sizes.batch, length) * GROUP // TILE + middle
            segment = tl.where(start <= index, middle, segment)
            first = tl.where(start <= index, start, first)
            beyond = tl.where(start <= index, beyond, middle)
        batch, tile = zero, index - first
        q_begin = _boundary(batching.cu_q, segment, sizes.batch, sizes.q_len)
        q_end = tl.maximum(_boundary(batching.cu_q, segment + 1, sizes.batch, sizes.q_len), q_begin)
        k_begin = _boundary(batching.cu_k, segment, sizes.batch, sizes.k_len)
        k_end = tl.maximum(_boundary(batching.cu_k, segment + 1, sizes.batch, sizes.k_len), k_begin)
        offset = k_end - q_end
        begin, end = k_begin, tl.where((segment == 0) | (segment > sizes.batch), k_begin, k_end)
    else:
        tiles = (length * GROUP + TILE - 1) // TILE
        batch, tile = index // tiles, index % tiles
        q_begin, q_end, k_begin, k_end, offset = zero, sizes.q_len, zero, sizes.k_len, zero
        begin, end = k_begin, k_end
    if batching.q_offsets is not None:
        offset = tl.minimum(tl.maximum(tl.load(batching.q_offsets + batch), -MAX_OFFSET), MAX_OFFSET).to(tl.int32)
    holes = zero != 0
    if batching.spans is not None:
        span = batching.spans + 3 * batch
        begin, end, holes = tl.load(span), tl.load(span + 1), tl.load(span + 2) != 0
    lo, hi = sizes.lo + offset, sizes.hi + offset
    return Sequence(batch, k_begin, k_end, Band(lo, hi, begin, end), Band(1 - hi, 1 - lo, q_begin, q_end), holes), tile


@triton.jit
def seen_keys(sequence: Sequence) -> tuple[tl.tensor, tl.tensor]:
    """The keys that some query of the sequence sees, holes aside. The slots outside may hold NaN."""
    return reach(sequence.keys, sequence.queries.begin, sequence.queries.end)


@triton.jit
def queries_of(sequence: Sequence, first: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The queries that see any of the keys `[first, first + SIZE)`."""
    return reach(sequence.queries, tl.maximum(first, sequence.keys.begin), tl.minimum(first + SIZE, sequence.keys.end))
