"""A piece of a call on a KV cache: one tile of a sequence's query rows, and a range of the keys that they see.

A block finds its piece from its own index, or reads it from the list that `schedule.py` writes. csrc/piece.cuh does
the same in CUDA.

Packed rows before and after all sequences count as sequences -1 and `batch`, which have no keys. A sequence begins at
the largest valid entry of `cu_q` so far, so each row has one owner whatever the entries are. To find that, a block
reads one section of the entries. If there are more, `section_maxima` first gives the largest of each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import problem

UNBOUNDED = tl.constexpr(problem.UNBOUNDED)
PITCH = tl.constexpr(12)  # int32 words from one piece of a list to the next
SECTION = tl.constexpr(256)  # sequences, or entries of `cu_q`, that a block looks at together
EXTRA = tl.constexpr(4)  # floats after a partial result's unnormalised output: its base-2 row max, its row sum, padding
BAD = tl.constexpr(-1)  # the `end` of a sequence with a value that the cache cannot have


class Requests(NamedTuple):
    """What tells one sequence of a call from the next. `CacheProblem` gives the meanings."""

    lengths: tl.tensor  # a pointer, or the length of all
    length_stride: tl.tensor
    cu_q: tl.tensor  # None unless packed
    batch: tl.tensor
    q_len: tl.tensor
    new_len: tl.tensor
    capacity: tl.tensor
    limit: tl.tensor
    left: tl.tensor


class Request(NamedTuple):
    """One sequence, or a vector of them."""

    batch: tl.tensor
    q_begin: tl.tensor  # its tokens of q
    q_end: tl.tensor
    end: tl.tensor  # its tokens, the new ones included, or BAD


class Piece(NamedTuple):
    request: Request
    tile: tl.tensor
    start: tl.tensor  # its keys, counted from the first that the tile sees
    stop: tl.tensor  # UNBOUNDED in a tile's last piece
    slot: tl.tensor  # among the partial results, or -1 if it is the whole tile
    following: tl.tensor  # the index of the block's next piece, or -1
    parts: tl.tensor  # in the last of several pieces of a tile, their number; else 0
    prefix: tl.tensor  # only with fixed splits: see `splits.py`


@triton.jit
def boundary(requests: Requests, index: tl.tensor) -> tl.tensor:
    """Entry `index` of `cu_q`. One that is out of range counts as 0, and as the end of q if it is the last."""
    entry = tl.load(requests.cu_q + index, (index >= 0) & (index <= requests.batch), -1)
    absent = tl.where(index >= requests.batch, requests.q_len, 0)
    return tl.where((entry >= 0) & (entry <= requests.q_len), entry, absent).to(tl.int32)


@triton.jit(do_not_specialize=["batch", "q_len"])
def section_maxima(cu_q: tl.tensor, batch: tl.tensor, q_len: tl.tensor, maxima: tl.tensor) -> None:
    """A block for each section but the last, which is the one with entry `batch + 1`."""
    requests = Requests(None, None, cu_q, batch, q_len, None, None, None, None)
    entries = boundary(requests, tl.program_id(0) * SECTION + tl.arange(0, SECTION))
    tl.store(maxima + tl.program_id(0), tl.max(entries))


@triton.jit
def _first_row(requests: Requests, maxima: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """The first row of sequence `batch`."""
    section, lane = batch // SECTION, tl.arange(0, SECTION)
    largest = boundary(requests, tl.minimum(section * SECTION + lane, batch))
    for first in tl.range(0, section, SECTION, num_stages=1):
        largest = tl.maximum(largest, tl.load(maxima + first + lane, first + lane < section, 0))
    return tl.max(largest)


@triton.jit
def _owner(requests: Requests, maxima: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The sequence that has this row of q."""
    last, lane = (requests.batch + 1) // SECTION, tl.arange(0, SECTION)
    section = last
    for first in tl.range(0, last, SECTION, num_stages=1):
        later = tl.load(maxima + first + lane, first + lane < last, 0) > row
        section = tl.minimum(section, tl.min(tl.where(later, first + lane, last)))
    entry = section * SECTION + lane
    return tl.min(tl.where(boundary(requests, entry) > row, entry, requests.batch + 1)) - 1


@triton.jit
def given(requests: Requests, batch: tl.tensor) -> tl.tuple:
    """What the caller says of a sequence: its length and, if packed, its entries. None of these loads waits."""
    real = (batch >= 0) & (batch < requests.batch)
    if requests.lengths.dtype.is_ptr():
        values: tl.tuple = (tl.load(requests.lengths + batch * requests.length_stride, real, 0),)
    else:
        values = (requests.lengths,)
    if requests.cu_q is not None:
        first = tl.load(requests.cu_q + batch, (batch >= 0) & (batch <= requests.batch), 0)
        second = tl.load(requests.cu_q + batch + 1, batch < requests.batch, requests.q_len)
        values += (first, second, boundary(requests, batch + 1))
    return values


@triton.jit
def new_tokens(requests: Requests, queries: tl.tensor) -> tl.tensor:
    return requests.new_len if requests.cu_q is None else tl.minimum(requests.new_len, queries)


@triton.jit
def checked(requests: Requests, batch: tl.tensor, values: tl.tuple, q_begin: tl.tensor) -> Request:
    """The sequence with the `given` values, whose rows begin at `q_begin`."""
    real, length = (batch >= 0) & (batch < requests.batch), values[0]
    q_end = tl.where(real, requests.q_len, 0) if requests.cu_q is None else tl.maximum(values[3], q_begin)
    new = new_tokens(requests, q_end - q_begin)
    bad = (length < 0) | (length > requests.limit - new)
    if requests.cu_q is not None:
        lost = tl.minimum(length, requests.left + q_end - q_begin - new) > requests.capacity  # by a ring
        bad = (real & (bad | lost)) | (values[1] != q_begin) | (values[2] != q_end)
    end = tl.where(bad, BAD, tl.where(real, length + new, 0)).to(tl.int32)
    return Request(tl.where(real, batch, 0), q_begin, q_end, end)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def next_requests(requests: Requests, first: tl.tensor, rows: tl.tensor) -> tuple[Request, tl.tensor]:
    """`SECTION` sequences from `first`, and where the last of them begins. `rows` is that of the one before."""
    batch = first + tl.arange(0, SECTION)
    values, q_begin = given(requests, batch), tl.zeros([SECTION], tl.int32)
    if requests.cu_q is not None:
        q_begin = tl.maximum(tl.associative_scan(boundary(requests, batch), 0, _larger), rows)
        rows = tl.max(q_begin)
    return checked(requests, batch, values, q_begin), rows


@triton.jit
def find(
    requests: Requests, maxima: tl.tensor, index: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The request and the tile that have `index`, of the `count` that `decoding.tile_count` gives. It may have no rows.

    Dense tiles go backwards, so the longest causal rows start first. Packed sequences have their first tiles in order,
    which takes no search. After those, index `n` takes the tile that follows the one with row `n * ROWS - 1`.
    """
    q_begin = index * 0
    if requests.cu_q is None:
        tiles = tl.cdiv(requests.q_len * GROUP, ROWS)
        batch, tile = (count - 1 - index) // tiles, (count - 1 - index) % tiles
        values = given(requests, batch)
    else:
        batch, n = tl.where(index == requests.batch + 1, -1, index), index - requests.batch - 1
        if n > 0:
            batch = _owner(requests, maxima, (n * ROWS - 1) // GROUP)
        values, q_begin = given(requests, batch), _first_row(requests, maxima, batch)
        tile = tl.where(n > 0, n - q_begin * GROUP // ROWS, 0)
    return checked(requests, batch, values, q_begin), tile


@triton.jit
def row_count(request: Request, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a tile that hold queries."""
    return tl.minimum((request.q_end - request.q_begin) * GROUP - tile * ROWS, ROWS)


@triton.jit
def read(pieces: tl.tensor, index: tl.tensor) -> Piece:
    x: tl.tuple = ()
    for field in tl.static_range(11):
        x += (tl.load(pieces + index * PITCH + field),)
    return Piece(Request(x[0], x[1], x[2], x[3]), x[4], x[5], x[6], x[7], x[8], x[9], x[10])


@triton.jit
def write(pieces: tl.tensor, index: tl.tensor, request: Request, others: tl.tuple, wanted: tl.tensor) -> None:
    """`others` are the fields from `tile` on."""
    for field in tl.static_range(4):
        tl.store(pieces + index * PITCH + field, request[field], wanted)
    for field in tl.static_range(len(others)):
        tl.store(pieces + index * PITCH + 4 + field, others[field], wanted)
