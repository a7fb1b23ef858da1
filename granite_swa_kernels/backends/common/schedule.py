"""Shares a call on a KV cache among blocks, from the lengths on the device. Every backend reads what it writes.

Prefill chunks get a list of their tiles, for a forward kernel. The tiles of the other sequences are laid end to end,
each as long as its keys and a fixed overhead, and that line is cut into an equal share for each worker, which is
one block for each key head. Worker `w` starts at piece `w`, and its later pieces follow as a linked list.

Each block of this kernel goes through all sequences, and writes only its own worker's pieces and its own chunks, so no
block waits for another.
"""

import triton
import triton.language as tl

from .pieces import BAD, UNBOUNDED, Request, Requests, boundary, checked, given, write

BLOCK = tl.constexpr(256)  # sequences at a time
DRAFT = tl.constexpr(32)  # a sequence with no more queries than this is never a chunk


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _requests(requests: Requests, first: tl.tensor, rows: tl.tensor) -> tuple[Request, tl.tensor]:
    """The sequences from `first`, and where the last of them begins. `rows` is that of the one before."""
    batch = first + tl.arange(0, BLOCK)
    values, q_begin = given(requests, batch), tl.zeros([BLOCK], tl.int32)
    if requests.cu_q is not None:
        q_begin = tl.maximum(tl.associative_scan(boundary(requests, batch), 0, _larger), rows)
        rows = tl.max(q_begin)
    return checked(requests, batch, values, q_begin), rows


@triton.jit
def _tiles(
    request: Request, left: tl.tensor, unit: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their number, and about how many `unit`s of keys each sees."""
    queries = request.q_end - request.q_begin
    keys = tl.minimum(tl.maximum(request.end, 0), left + tl.minimum(queries, ROWS // GROUP + 2))
    return tl.cdiv(queries * GROUP, ROWS), keys // unit


@triton.jit
def _write_chunk(
    chunks: tl.tensor,
    first: tl.tensor,
    tiles: tl.tensor,
    request: Request,
    requests: Requests,
    table: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """A piece for each tile, whose `start` tells whether a page is absent. The forward kernels trust the others."""
    batch, q_begin, q_end, end = request
    holes = end * 0
    if table is not None:
        row, stop = table + batch.to(tl.int64) * (requests.capacity // PAGE), tl.cdiv(tl.maximum(end, 0), PAGE)
        found = tl.zeros([4 * BLOCK], tl.int32)
        for at in tl.range(
            tl.maximum(end - (q_end - q_begin) - requests.left, 0) // PAGE, stop, 4 * BLOCK, num_stages=1
        ):
            entry = at + tl.arange(0, 4 * BLOCK)
            page = tl.load(row + entry, entry < stop, 0)
            found = tl.maximum(found, tl.where(page >= pages, 2, (page < 0).to(tl.int32)))
        holes = tl.max(found)
        end = tl.where(holes == 2, BAD, end)
    for at in range(0, tiles, BLOCK):
        tile = at + tl.arange(0, BLOCK)
        write(chunks, 1 + first + tile, Request(batch, q_begin, q_end, end), (tile, holes), tile < tiles)


@triton.jit(do_not_specialize=[*Requests._fields, "pages", "unit", "overhead", "fewest"])
def schedule(
    lengths: tl.tensor,
    length_stride: tl.tensor,
    cu_q: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    left: tl.tensor,
    pieces: tl.tensor,
    unit: tl.tensor,
    overhead: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    chunks: tl.tensor = None,
    table: tl.tensor = None,
    pages: tl.tensor = 0,
    fewest: tl.tensor = 0,
    PAGE: tl.constexpr = None,
    CHUNK_GROUP: tl.constexpr = None,
    CHUNK_ROWS: tl.constexpr = None,
) -> None:
    """A tile costs `overhead`, at least 1, and 1 for each `unit` keys. There are chunks only if they hold more than
    `fewest` queries in all. The first word of `chunks` is their tiles' number, and the second is 0, for a counter.
    """
    requests = Requests(lengths, length_stride, cu_q, batch, q_len, new_len, capacity, limit, left)
    worker, workers = tl.program_id(0), tl.num_programs(0)
    zero = worker * 0
    rows, total, long_cost, long_queries = zero, zero, zero, zero
    for first in tl.range(-1, batch + 1, BLOCK, num_stages=1):
        request, rows = _requests(requests, first, rows)
        tiles, units = _tiles(request, left, unit, GROUP, ROWS)
        total += tl.sum(tiles * (units + overhead))
        if chunks is not None:
            queries = request.q_end - request.q_begin
            long_cost += tl.sum(tl.where(queries > DRAFT, tiles * (units + overhead), 0))
            long_queries += tl.sum(tl.where(queries > DRAFT, queries, 0))
    most = tl.where(long_queries > fewest, DRAFT, UNBOUNDED)
    total -= tl.where(long_queries > fewest, long_cost, 0)
    share = tl.maximum(tl.cdiv(total, workers), overhead)
    low, high = worker * share, tl.minimum(worker * share + share, total)
    if pieces is not None:
        write(
            pieces, worker, Request(zero, zero, zero, zero), (zero, zero, zero, zero - 1, zero - 1, zero), low >= high
        )

    rows, cost_before, tiles_before, chunk_tiles = zero, zero, zero, zero
    for first in tl.range(-1, batch + 1, BLOCK, num_stages=1):
        request, rows = _requests(requests, first, rows)
        queries = request.q_end - request.q_begin
        if pieces is not None:
            tiles, units = _tiles(request, left, unit, GROUP, ROWS)
            tiles, each = tl.where(queries > most, 0, tiles), units + overhead
            origin = cost_before + tl.cumsum(tiles * each, 0) - tiles * each
            link = workers + tiles_before + tl.cumsum(tiles, 0) - tiles
            tile, beyond = tl.maximum(low - origin, 0) // each, tl.minimum(tl.cdiv(high - origin, each), tiles)
            for _step in range(tl.where(low < high, tl.max(beyond - tile), 0)):
                begin = origin + tile * each
                opener, closer = begin // share, (begin + each - 1) // share  # the tile's first and last worker
                start = tl.minimum(tl.maximum(low - begin, 0), units + 1) * unit
                stop = tl.where(worker == closer, UNBOUNDED, tl.minimum(high - begin, units + 1) * unit)
                slot = tl.where(opener == closer, -1, opener + worker)  # consecutive, and no other tile's
                following = tl.where(begin + each < high, link + tile + 1, -1)
                parts = tl.where((worker == closer) & (opener < closer), closer - opener + 1, 0)
                index = tl.where(begin <= low, worker, link + tile)
                write(pieces, index, request, (tile, start, stop, slot, following, parts), tile < beyond)
                tile += 1
            cost_before, tiles_before = cost_before + tl.sum(tiles * each), tiles_before + tl.sum(tiles)
        if chunks is not None and long_queries > fewest:
            tiles = tl.where(queries > most, tl.cdiv(queries * CHUNK_GROUP, CHUNK_ROWS), 0)
            number, before = tl.cumsum((tiles > 0).to(tl.int32), 0), chunk_tiles + tl.cumsum(tiles, 0) - tiles
            for wanted in range(worker + 1, tl.max(number) + 1, workers):
                fields = before, tiles, request.batch, request.q_begin, request.q_end, request.end
                x = [tl.sum(tl.where((number == wanted) & (tiles > 0), field, 0)) for field in fields]
                _write_chunk(chunks, x[0], x[1], Request(x[2], x[3], x[4], x[5]), requests, table, pages, PAGE)
            chunk_tiles += tl.sum(tiles)
    if chunks is not None:
        tl.store(chunks, chunk_tiles, worker == 0)
        tl.store(chunks + 1, zero, worker == 0)
