"""Lists the work of a forward kernel on a KV cache: the tiles of the prefill chunks, and parts of the long ones.

The forward kernel's blocks take the list from its end, each as soon as it is free. So the last one ends at most one
piece of work after the mean, and a tile that sees many keys must be cut. A part of a tile stores partial results, as a
decode's does, and the same kernel merges them. All tiles of a sequence have the same number of parts:

- If that leaves no more pieces than there are blocks, a part has at most 5/4 of a block's mean keys.
- Otherwise the parts of the sequence's last tiles to start have at most 2/5 of them.

But no part has fewer keys than `SPLIT_COST`. With `batch_invariant=True` the same tiles are cut, into the fixed splits
of `splits.py`: the last ones are a part each, as far as there are slots, and the first part has all before them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import pieces
from .pieces import BAD, PITCH, SECTION, UNBOUNDED, Request, Requests

DRAFT = tl.constexpr(32)  # a sequence with no more queries than this is never a chunk
SPLIT_COST = tl.constexpr(256)  # the keys that a block could read in the time that it takes to start, end and merge


class Chunk(NamedTuple):
    """One entry of the list, after a header whose first word is their number and whose second is 0, for a counter."""

    request: Request
    tile: tl.tensor
    start: tl.tensor  # its keys, as positions in the sequence
    stop: tl.tensor
    slot: tl.tensor  # among the partial results, or -1 if it is the whole tile
    holes: tl.tensor  # whether a page of the sequence is absent. The forward kernels trust the others.


class Listing(NamedTuple):
    """Where the list goes, and what it is for."""

    chunks: tl.tensor
    cut_tiles: tl.tensor  # [most_cuts] of `pieces.Piece`, for the merge
    most_cuts: tl.tensor  # from the function of that name, or 0 to cut nothing
    blocks: tl.tensor  # of the forward kernel that are resident at once
    heads: tl.tensor  # the blocks that each entry takes
    table: tl.tensor
    pages: tl.tensor


class Tiles(NamedTuple):
    """Of each sequence: their number, and the keys that they see."""

    count: tl.tensor
    longest: tl.tensor
    mean: tl.tensor
    tail: tl.tensor  # how long one of them may still run after all have started


def most_cuts(blocks: int, heads: int) -> int:
    """Each cut has 2/5 of a block's mean keys before it. The parts of the cut tiles are at most twice as many."""
    return 5 * blocks // (2 * heads) + 1


@triton.jit
def read(chunks: tl.tensor, index: tl.tensor) -> Chunk:
    piece = pieces.read(chunks, 1 + index)
    return Chunk(piece[0], piece[1], piece[2], piece[3], piece[4], piece[5])


@triton.jit
def _tiles(request: Request, left: tl.tensor, listing: Listing, GROUP: tl.constexpr, ROWS: tl.constexpr) -> Tiles:
    TOKENS: tl.constexpr = (ROWS + GROUP - 1) // GROUP
    queries = request.q_end - request.q_begin
    longest = tl.minimum(tl.maximum(request.end, 0), left + TOKENS)
    shortest = tl.minimum(tl.maximum(request.end - queries + TOKENS, 0), longest)
    mean = (longest + shortest) // 2
    # Longer tiles start first, which makes up for their length, but only once they are enough to fill the GPU.
    triangle = tl.minimum(queries, listing.blocks * TOKENS // listing.heads) // 2
    count = tl.where(queries > DRAFT, tl.cdiv(queries * GROUP, ROWS), 0)
    return Tiles(count, longest, mean, tl.minimum(tl.maximum(shortest, triangle), mean))


@triton.jit
def _parts(tiles: Tiles, listing: Listing, share: tl.tensor, one_wave: tl.tensor) -> tl.tensor:
    """Of each tile. `share` is a block's mean keys."""
    wanted = tl.cdiv(tl.where(one_wave, tiles.longest, tiles.tail), tl.where(one_wave, 25, 8) * tl.cdiv(share, 20))
    return tl.where(listing.most_cuts > 0, tl.maximum(tl.minimum(wanted, tiles.tail // SPLIT_COST), 1), 1)


@triton.jit
def _checked_pages(
    request: Request, requests: Requests, listing: Listing, PAGE: tl.constexpr
) -> tuple[Request, tl.tensor]:
    """The request, made bad if it sees a page past the cache's last, and whether it sees an absent one."""
    ENTRIES: tl.constexpr = 1024
    batch, q_begin, q_end, end = request
    holes = end * 0
    if listing.table is not None:
        row, stop = listing.table + batch.to(tl.int64) * (requests.capacity // PAGE), tl.cdiv(tl.maximum(end, 0), PAGE)
        found = tl.zeros([ENTRIES], tl.int32)
        for at in tl.range(tl.maximum(end - (q_end - q_begin) - requests.left, 0) // PAGE, stop, ENTRIES, num_stages=1):
            entry = at + tl.arange(0, ENTRIES)
            page = tl.load(row + entry, entry < stop, 0)
            found = tl.maximum(found, tl.where(page >= listing.pages, 2, (page < 0).to(tl.int32)))
        holes = tl.max(found)
        end = tl.where(holes == 2, BAD, end)
    return Request(batch, q_begin, q_end, end), holes


@triton.jit
def _write(
    request: Request,
    parts: tl.tensor,
    before: tl.tuple,
    requests: Requests,
    listing: Listing,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """One sequence's entries. `before` counts the entries, the slots and the cut tiles of the earlier ones."""
    request, holes = _checked_pages(request, requests, listing, PAGE)
    queries, end = request.q_end - request.q_begin, tl.maximum(request.end, 0)
    count = tl.cdiv(queries * GROUP, ROWS) * parts
    for at in range(0, count, SECTION):
        entry = at + tl.arange(0, SECTION)
        if SPLIT is None:
            tile, part = entry // parts, entry % parts
        else:  # the first parts are the longest, so they start first
            tile, part = entry % (count // parts), parts - 1 - entry // (count // parts)
        first = tl.maximum(end - queries + tile * ROWS // GROUP - requests.left, 0)
        last = tl.minimum(end - queries + (tile * ROWS + ROWS - 1) // GROUP + 1, end)
        if SPLIT is None:
            steps = tl.cdiv(tl.maximum(last - first, 0), KEYS)
            cuts = [first + (steps // parts * n + tl.minimum(steps % parts, n)) * KEYS for n in (part, part + 1)]
        else:
            cuts = [tl.maximum(tl.cdiv(last, SPLIT) - parts + n, 0) * SPLIT for n in (part, part + 1)]
        start = tl.where(part == 0, 0, tl.minimum(cuts[0], end))
        stop = tl.where(part == parts - 1, end, tl.minimum(cuts[1], end))
        merged = (parts > 1) & (request.end != BAD)  # each part of a bad tile writes the same NaN
        if SPLIT is None:
            slot = before[1] + entry
        else:
            slot = (before[1] + tile * parts) * ROWS + part * pieces.row_count(request, tile, GROUP, ROWS)
        slot = tl.where(merged, slot, -1)
        pieces.write(listing.chunks, 1 + before[0] + entry, request, (tile, start, stop, slot, holes), entry < count)
        fields = tile, start, stop, slot, slot, tl.where(merged, parts, 0)
        closes = (entry < count) & (parts > 1) & (part == (parts - 1 if SPLIT is None else 0))  # as `combine` takes it
        pieces.write(listing.cut_tiles, before[2] + tile, request, fields, closes)


@triton.jit
def list_chunks(
    requests: Requests,
    listing: Listing,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Each block goes through all sequences, and the blocks take turns to write the chunks among them."""
    block, zero = tl.program_id(0), tl.program_id(0) * 0
    rows, keys, entries = zero, zero.to(tl.int64), zero
    for first in tl.range(-1, tl.where(listing.most_cuts > 0, requests.batch + 1, -1), SECTION, num_stages=1):
        request, rows = pieces.next_requests(requests, first, rows)
        tiles = _tiles(request, requests.left, listing, GROUP, ROWS)
        keys += tl.sum(tiles.count.to(tl.int64) * tiles.mean)
    share = tl.minimum(keys * listing.heads // listing.blocks + 1, UNBOUNDED).to(tl.int32)

    rows = zero
    for first in tl.range(-1, tl.where(keys > 0, requests.batch + 1, -1), SECTION, num_stages=1):
        request, rows = pieces.next_requests(requests, first, rows)
        tiles = _tiles(request, requests.left, listing, GROUP, ROWS)
        entries += tl.sum(tiles.count * _parts(tiles, listing, share, True))
    one_wave = entries <= listing.blocks // listing.heads

    if SPLIT is not None:
        rows, cut_count = zero, zero
        for first in tl.range(-1, tl.where(keys > 0, requests.batch + 1, -1), SECTION, num_stages=1):
            request, rows = pieces.next_requests(requests, first, rows)
            tiles = _tiles(request, requests.left, listing, GROUP, ROWS)
            cut_count += tl.sum(tl.where(_parts(tiles, listing, share, one_wave) > 1, tiles.count, 0))
        most_parts = 2 * listing.most_cuts // tl.maximum(cut_count, 1)

    rows, totals = zero, (zero, zero, zero)
    for first in tl.range(-1, requests.batch + 1, SECTION, num_stages=1):
        request, rows = pieces.next_requests(requests, first, rows)
        tiles = _tiles(request, requests.left, listing, GROUP, ROWS)
        parts = _parts(tiles, listing, share, one_wave)
        if SPLIT is not None:
            parts = tl.where(parts > 1, tl.minimum(tl.cdiv(tiles.longest, SPLIT), most_parts), 1)
        cut = tl.where(parts > 1, tiles.count, 0)
        counts = tiles.count * parts, cut * parts, cut
        number = tl.cumsum((tiles.count > 0).to(tl.int32), 0)
        for wanted in range(block + 1, tl.max(number) + 1, tl.num_programs(0)):
            own = (number == wanted) & (tiles.count > 0)
            x = [tl.sum(tl.where(own, field, 0)) for field in (request[0], request[1], request[2], request[3], parts)]
            before = _added(totals, counts, number < wanted)
            _write(Request(x[0], x[1], x[2], x[3]), x[4], before, requests, listing, PAGE, GROUP, ROWS, KEYS, SPLIT)
        totals = _added(totals, counts, True)
    if block == 0:
        tl.store(listing.chunks, totals[0])
        tl.store(listing.chunks + 1, zero)
        for at in range(totals[2] * PITCH, listing.most_cuts * PITCH, SECTION):  # no parts to merge
            word = at + tl.arange(0, SECTION)
            tl.store(listing.cut_tiles + word, zero, word < listing.most_cuts * PITCH)


@triton.jit
def _added(totals: tl.tuple, counts: tl.tuple, wanted: tl.tensor) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        sums += (totals[i] + tl.sum(tl.where(wanted, counts[i], 0)),)
    return sums
