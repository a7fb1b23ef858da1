"""Shares a call on a KV cache among blocks, from the lengths on the device. Every backend reads what it writes.

Prefill chunks go to a forward kernel, by the list of `chunks.py`. The tiles of the other sequences are laid end to end,
each as long as its keys and a fixed overhead, and that line is cut into an equal share for each worker, which is
one block for each key head. Worker `w` starts at piece `w`, and its later pieces follow as a linked list.

Each block of this kernel goes through all sequences, and writes only its own worker's pieces or its own chunks, so no
block waits for another.
"""

import triton
import triton.language as tl

from .chunks import DRAFT, Listing, list_chunks
from .pieces import SECTION, UNBOUNDED, Request, Requests, next_requests, write


@triton.jit
def _tiles(
    request: Request, left: tl.tensor, unit: tl.tensor, MOST: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their number, and about how many `unit`s of keys each sees. A sequence of more than `MOST` queries has none."""
    queries = request.q_end - request.q_begin
    keys = tl.minimum(tl.maximum(request.end, 0), left + tl.minimum(queries, ROWS // GROUP + 2))
    return tl.where(queries > MOST, 0, tl.cdiv(queries * GROUP, ROWS)), keys // unit


@triton.jit
def _in_splits(
    fields: tl.tuple, first: tl.tensor, keys: tl.tensor, slots: tl.tensor, tiles: tl.tensor, SPLIT: tl.constexpr
) -> tl.tuple:
    """A piece's fields from `tile` on, for a tile of fewer than `keys` that can be cut only between fixed splits.

    Its `start` and `stop` then count splits, and its `slot` is that of the tile's first. If it has no more keys than
    one, or the slots from `first` are too few, the piece that starts the tile takes all of it, and the others nothing.
    """
    tile, start, stop, slot, following, parts = fields
    count = keys // SPLIT + 2
    cut = (slot >= 0) & (keys > SPLIT) & (first + count <= slots)
    tile = tl.where(cut | (start == 0), tile, tiles)
    stop = tl.where(cut & (stop != UNBOUNDED), (stop + SPLIT // 2) // SPLIT, UNBOUNDED)
    slot, parts = tl.where(cut, first, -1).to(tl.int32), tl.where(cut & (parts > 0), count, 0)
    return tile, (start + SPLIT // 2) // SPLIT, stop, slot, following, parts


@triton.jit
def _list_pieces(
    requests: Requests,
    pieces: tl.tensor,
    unit: tl.tensor,
    overhead: tl.tensor,
    slots: tl.tensor,
    MOST: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """A tile costs `overhead`, at least 1, and 1 for each `unit` keys."""
    worker, workers = tl.program_id(0), tl.num_programs(0)
    zero = worker * 0
    rows, total = zero, zero
    for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
        request, rows = next_requests(requests, first, rows)
        tiles, units = _tiles(request, requests.left, unit, MOST, GROUP, ROWS)
        total += tl.sum(tiles * (units + overhead))
    share = tl.maximum(tl.cdiv(total, workers), overhead)
    low, high = worker * share, tl.minimum(worker * share + share, total)
    write(pieces, worker, Request(zero, zero, zero, zero), (zero, zero, zero, zero - 1, zero - 1, zero), low >= high)

    rows, cost_before, tiles_before = zero, zero, zero
    for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
        request, rows = next_requests(requests, first, rows)
        tiles, units = _tiles(request, requests.left, unit, MOST, GROUP, ROWS)
        each = units + overhead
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
            fields = tile, start, stop, slot, following, parts
            if slots is not None:  # they follow the line, with two to spare for each tile that may be cut
                first_slot = begin.to(tl.int64) * unit // SPLIT + 2 * tl.minimum(opener, link + tile - workers)
                fields = _in_splits(fields, first_slot, (units + 1) * unit, slots, tiles, SPLIT)
            write(pieces, index, request, fields, tile < beyond)
            tile += 1
        cost_before, tiles_before = cost_before + tl.sum(tiles * each), tiles_before + tl.sum(tiles)


@triton.jit(do_not_specialize=[*Requests._fields, "unit", "overhead", "most_cuts", "blocks", "heads", "pages", "slots"])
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
    cut_tiles: tl.tensor = None,
    most_cuts: tl.tensor = 0,
    blocks: tl.tensor = 0,
    heads: tl.tensor = 0,
    table: tl.tensor = None,
    pages: tl.tensor = 0,
    PAGE: tl.constexpr = None,
    CHUNK_GROUP: tl.constexpr = None,
    CHUNK_ROWS: tl.constexpr = None,
    CHUNK_KEYS: tl.constexpr = None,
    slots: tl.tensor = None,  # of partial results, where those are of fixed splits
    SPLIT: tl.constexpr = None,
) -> None:
    """Along its second axis, the grid has blocks for `pieces` and then for `chunks`, where each is given."""
    requests = Requests(lengths, length_stride, cu_q, batch, q_len, new_len, capacity, limit, left)
    if pieces is not None and tl.program_id(1) == 0:
        _list_pieces(
            requests, pieces, unit, overhead, slots, UNBOUNDED if chunks is None else DRAFT, GROUP, ROWS, SPLIT
        )
    elif chunks is not None:
        listing = Listing(chunks, cut_tiles, most_cuts, blocks, heads, table, pages)
        list_chunks(requests, listing, PAGE, CHUNK_GROUP, CHUNK_ROWS, CHUNK_KEYS, SPLIT)
