"""Shares a call on a KV cache among blocks, from the lengths on the device. Every backend reads what it writes.

Prefill chunks go to a forward kernel, by the list of `chunks.py`. The tiles of the other sequences are laid end to end,
each as long as its keys and a fixed overhead, and that line is cut into an equal share for each worker, which is
one block for each key head. Worker `w` starts at piece `w`, and its later pieces follow as a linked list.

Each block of this kernel goes through all sequences, and writes only its own workers' pieces or its own chunks, so no
block waits for another.
"""

import triton
import triton.language as tl

from .chunks import DRAFT, Listing, list_chunks
from .pieces import SECTION, UNBOUNDED, Request, Requests, next_requests, write


@triton.jit
def _tiles(
    request: Request, left: tl.tensor, MOST: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their number, and the most keys that one of them sees. A sequence of more than `MOST` queries has none."""
    queries = request.q_end - request.q_begin
    keys = tl.minimum(tl.maximum(request.end, 0), left + tl.minimum(queries, ROWS // GROUP + 2))
    return tl.where(queries > MOST, 0, tl.cdiv(queries * GROUP, ROWS)), keys


@triton.jit
def _parts(
    request: Request, left: tl.tensor, tiles: tl.tensor, keys: tl.tensor, prefix: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """The partial results of a tile whose first `prefix` fixed splits give one, or 0 if that would be the only one."""
    splits = tl.cdiv(keys, SPLIT) + (request.end > left)  # a window may start in the middle of one
    return tl.where((tiles > 0) & (splits > prefix), splits - prefix + 1, 0)


@triton.jit
def _slots(request: Request, parts: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return ((request.q_end - request.q_begin) * GROUP).to(tl.int64) * parts


@triton.jit
def _prefix(
    requests: Requests,
    wanted: tl.tensor,
    slots: tl.tensor,
    MOST: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """About the shortest with which the `slots` are enough. A prefix of 1 takes `wanted`."""
    prefix = tl.program_id(0) * 0 + 1
    while wanted > slots:
        prefix, wanted, rows = prefix + prefix // 4 + 1, wanted * 0, prefix * 0
        for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
            request, rows = next_requests(requests, first, rows)
            tiles, keys = _tiles(request, requests.left, MOST, GROUP, ROWS)
            wanted += tl.sum(_slots(request, _parts(request, requests.left, tiles, keys, prefix, SPLIT), GROUP))
    return prefix


@triton.jit
def _in_splits(
    fields: tl.tuple, first: tl.tensor, count: tl.tensor, prefix: tl.tensor, tiles: tl.tensor, SPLIT: tl.constexpr
) -> tl.tuple:
    """A piece's fields from `tile` on, for a tile that can be cut only between its `count` parts from `_parts`.

    Its `start` and `stop` then count splits, and its `slot` is the tile's `first`. If it has no parts, the piece that
    starts the tile takes all of it, and the others nothing.
    """
    tile, start, stop, slot, following, parts = fields
    cut = (slot >= 0) & (count > 0)
    tile = tl.where(cut | (start == 0), tile, tiles)
    nearest = [(x + SPLIT // 2) // SPLIT for x in (start, stop)]
    ends = [tl.where(x > 0, tl.minimum(tl.maximum(x, prefix), prefix + count - 1), 0) for x in nearest]
    stop = tl.where(cut & (stop != UNBOUNDED), ends[1], UNBOUNDED)
    slot, parts = tl.where(cut, first, -1).to(tl.int32), tl.where(cut & (parts > 0), count, 0)
    return tile, ends[0], stop, slot, following, parts


@triton.jit
def _share(wave: tl.constexpr, share: tl.tensor, total: tl.tensor) -> tl.tuple:
    """This block's worker in that wave, and where its part of the line starts and stops."""
    worker = wave * tl.num_programs(0) + tl.program_id(0)
    return worker, worker * share, tl.minimum(worker * share + share, total)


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
    WAVES: tl.constexpr,
) -> None:
    """A tile costs `overhead`, at least 1, and 1 for each `unit` keys."""
    workers, zero = tl.num_programs(0) * WAVES, tl.program_id(0) * 0
    rows, total, wanted = zero, zero, zero.to(tl.int64)
    for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
        request, rows = next_requests(requests, first, rows)
        tiles, keys = _tiles(request, requests.left, MOST, GROUP, ROWS)
        total += tl.sum(tiles * (keys // unit + overhead))
        if slots is not None:
            wanted += tl.sum(_slots(request, _parts(request, requests.left, tiles, keys, 1, SPLIT), GROUP))
    prefix = zero + 1 if slots is None else _prefix(requests, wanted, slots, MOST, GROUP, ROWS, SPLIT)
    last_fields: tl.tuple = () if SPLIT is None else (prefix,)
    share = tl.maximum(tl.cdiv(total, workers), overhead)
    for wave in tl.static_range(WAVES):
        worker, low, high = _share(wave, share, total)
        nothing = (zero, zero, zero, zero - 1, zero - 1, zero) + last_fields
        write(pieces, worker, Request(zero, zero, zero, zero), nothing, low >= high)

    rows, cost_before, tiles_before, slots_before = zero, zero, zero, zero.to(tl.int64)
    for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
        request, rows = next_requests(requests, first, rows)
        tiles, keys = _tiles(request, requests.left, MOST, GROUP, ROWS)
        units = keys // unit
        each = units + overhead
        origin = cost_before + tl.cumsum(tiles * each, 0) - tiles * each
        link = workers + tiles_before + tl.cumsum(tiles, 0) - tiles
        if slots is not None:
            count = _parts(request, requests.left, tiles, keys, prefix, SPLIT)
            taken = _slots(request, count, GROUP)
            own_slots = slots_before + tl.cumsum(taken, 0) - taken
            slots_before += tl.sum(taken)
        for wave in tl.static_range(WAVES):
            worker, low, high = _share(wave, share, total)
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
                if slots is not None:
                    fields = _in_splits(fields, own_slots + tile * ROWS * count, count, prefix, tiles, SPLIT)
                write(pieces, index, request, fields + last_fields, tile < beyond)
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
    WAVES: tl.constexpr = 1,  # the workers that a block writes for
) -> None:
    """Along its second axis, the grid has blocks for `pieces` and then for `chunks`, where each is given."""
    requests = Requests(lengths, length_stride, cu_q, batch, q_len, new_len, capacity, limit, left)
    if pieces is not None and tl.program_id(1) == 0:
        MOST: tl.constexpr = UNBOUNDED if chunks is None else DRAFT
        _list_pieces(requests, pieces, unit, overhead, slots, MOST, GROUP, ROWS, SPLIT, WAVES)
    elif chunks is not None:
        listing = Listing(chunks, cut_tiles, most_cuts, blocks, heads, table, pages)
        list_chunks(requests, listing, PAGE, CHUNK_GROUP, CHUNK_ROWS, CHUNK_KEYS, SPLIT)
