"""How a call on a KV cache is divided between a decode and a forward kernel, and among their blocks.

It goes by shapes alone, so one CUDA graph replays a call with any lengths and any mix of queries.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import device, tables
from ..problem import MAX_TOKENS, CacheProblem, Problem
from ..recording import each_call
from .arguments import MAX_TOKEN_STRIDE, View, contiguous, matrix_strides, view
from .chunks import DRAFT, SPLIT_COST, most_cuts
from .launching import launch
from .pieces import EXTRA, PITCH, SECTION, section_maxima
from .schedule import schedule
from .splits import SPLIT, WAVES, slot_count, split_count
from .visibility import Batching, Sizes

BLOCKS_AN_SM = 2
LONG = 1024  # keys, from which sharing out a tile repays the further launches
UNIT, OVERHEAD = 16, 4  # a schedule cuts between units of keys, and a block moves on to a tile in the time of so many
APPEND_TOKENS = 16  # in a block of the separate append


class Append(enum.IntEnum):
    """When the new tokens are stored. The decode kernels always read them from `k` and `v`."""

    ANY_TIME = 0  # no query sees a slot that they overwrite
    AFTER_READS = 1  # one block does all the reading of a sequence's head
    APART = 2  # in a launch of their own, after the decode kernel and before the forward kernel


class Tensors(NamedTuple):
    """As the kernels take them. FP8 is bytes."""

    q: View
    k_cache: View
    v_cache: View
    out: View
    lse: Tensor


class Division(NamedTuple):
    """The decode kernel has a block for each of `tiles`, each key head and each of `splits`."""

    tiles: int  # the indices that `pieces.find` takes or, with `pieces`, the workers
    splits: int
    waves: int  # the workers for each block of `schedule`, and of the merge
    pieces: Tensor | None  # from `schedule`
    partials: Tensor | None  # float32 rows of `Dv + EXTRA`: [splits, the LSE's], or [slots, Hkv, the rows of a slot]
    append: Append
    append_tiles: int
    maxima: Tensor | None  # for `pieces.find`, if the call is packed


class Decoder(NamedTuple):
    rows: int  # of a tile
    launch: Callable[[CacheProblem, Tensors, Division], None]  # also merges and appends


class Chunks(NamedTuple):
    """The forward kernel's work, from `chunks.py`."""

    entries: Tensor
    most_entries: int
    cut_tiles: Tensor | None  # None if the shapes show that no tile is long enough to cut
    partials: Tensor  # float32 [slots, blocks an entry, a tile's rows, Dv + EXTRA]; a placeholder if nothing is cut


class Prefiller(NamedTuple):
    rows: int  # of a tile
    keys: int
    group: int  # rows for each token
    blocks_an_sm: int
    launch: Callable[[CacheProblem, Tensors, Chunks], None]  # also merges


def run(problem: CacheProblem, out: Tensor, lse: Tensor, decoder: Decoder, prefiller: Prefiller) -> None:
    """A tensor whose rows are not aligned runs is copied, and copied back if the kernels write it."""
    if not problem.batch:  # the scales may then be empty, and packed rows in no sequence would read one
        problem = problem._replace(k_scale=None, v_scale=None)
    caches = [x.view(torch.uint8) if problem.quantised else x for x in (problem.k_cache, problem.v_cache)]
    most = MAX_TOKEN_STRIDE if problem.block_table is None else 2**32  # in pages, each token has a 64-bit address
    k_cache, v_cache = (view(x, 16 if problem.quantised and x.shape[3] % 16 == 0 else 8, most) for x in caches)
    tensors = Tensors(view(problem.q), k_cache, v_cache, view(out), lse)
    prefills = has_chunks(problem, decoder.rows)
    chunks = _empty_chunks(problem, prefiller, lse) if prefills else None
    division = _divide(problem, decoder, chunks, lse)
    if prefills or division.pieces is not None:
        problem = aligned(problem)
    if chunks is not None:
        _schedule(problem, decoder, division, *_listing(problem, prefiller, chunks))
    elif division.pieces is not None:
        _schedule(problem, decoder, division)
    decoder.launch(problem, tensors, division)
    if chunks is not None:
        prefiller.launch(problem, tensors, chunks)
    for given, used in zip((out, *caches), (tensors.out, k_cache, v_cache), strict=True):
        if used.data is not given and (given is out or problem.k is not None):
            given.copy_(used.data)


def as_cached(problem: Problem) -> CacheProblem | None:
    """A call of `attention` as one on a full cache, whose kernels can split the keys, if its tiles are too few."""
    q, k, v, tokens, slots = *problem[:3], problem.q.shape[-3], problem.k.shape[-3]
    at_the_end = not problem.packed and problem.q_offsets is None and problem.q_offset == slots - tokens
    if not at_the_end or not slots or problem.dropout_p or (problem.batch_invariant and problem.right):
        return None
    if tokens * problem.group > tables.FEW_ROWS:
        if problem.left < LONG or slots - tokens < LONG:
            return None
        rows_an_sm = 256 if problem.key_mask is None else 64  # a mask keeps it on the slower decode kernel
        if q.numel() // q.shape[-1] >= rows_an_sm * device.current().processors:
            return None
    tensors = None, problem.sinks, None, None, None, problem.key_mask, None, None
    scoring = problem.left, problem.right, problem.scale, problem.softcap
    return CacheProblem(q, k, v, *tensors, slots, slots, slots, *scoring, None, None, problem.batch_invariant)


def has_chunks(problem: CacheProblem, rows: int) -> bool:
    """Whether a forward kernel is launched. It takes all of a dense call, and the chunks of a packed one.

    That takes more launches, so the decode kernel, with tiles of `rows` rows, keeps a call with little work.
    """
    tokens = problem.q.shape[-3]
    if problem.num_splits is not None or problem.key_mask is not None or problem.limit != problem.capacity:
        return False
    if not problem.batch:  # only padding, and perhaps no cache to describe to TMA
        return False
    if tokens > 2 * DRAFT.value and _keys(problem, rows) >= LONG and (not problem.packed or tokens > 8 * problem.batch):
        return True  # more than drafts would explain
    if not problem.packed:
        return tokens > DRAFT.value and tokens * problem.batch > _fewest(problem, rows)
    if problem.left < SPLIT_COST.value and tokens * problem.group <= 64 * problem.batch:
        return False  # mostly decodes, on a window: the further launches would cost more than they save
    return tokens > _fewest(problem, rows)


def aligned(problem: CacheProblem) -> CacheProblem:
    """With its small tensors as Triton's kernels take them."""
    names = "sinks", "block_table", "cu_seqlens_q"
    return problem._replace(**{name: contiguous(getattr(problem, name)) for name in names})


def requests(problem: CacheProblem) -> tuple[Any, ...]:
    """The fields of `pieces.Requests`."""
    lengths = (problem.length, 0) if problem.lengths is None else (problem.lengths, matrix_strides(problem.lengths)[1])
    sizes = problem.batch, problem.q.shape[-3], problem.new_tokens, problem.capacity, problem.limit, problem.left
    return *lengths, problem.cu_seqlens_q, *sizes


def sizes(problem: CacheProblem) -> Sizes:
    heads, tokens = problem.k_cache.shape[2], problem.q.shape[-3]
    return Sizes(problem.batch, heads, tokens, problem.capacity, -problem.left, problem.right + 1)


def batching(problem: CacheProblem, chunks: Chunks) -> Batching:
    page = None if problem.block_table is None else tl.constexpr(int(problem.k_cache.shape[1]))
    return Batching(None, None, None, problem.cu_seqlens_q, None, chunks.entries, problem.block_table, page)


def tile_count(problem: CacheProblem, rows: int, tile: int) -> int:
    """The number of indices that `pieces.find` takes, for a token axis of `rows` rows."""
    if problem.packed:
        return problem.batch + 2 + (rows - 1) // tile if rows else 0
    return -(-rows // tile) * problem.batch


def _empty_chunks(problem: CacheProblem, prefiller: Prefiller, lse: Tensor) -> Chunks:
    tokens = problem.q.shape[-3]
    if problem.packed:  # each chunk may end in a part of a tile
        ends = each_call(min, problem.batch + 2, tokens // DRAFT.value)
        count = tokens * prefiller.group // prefiller.rows + ends
    else:
        count = tile_count(problem, tokens * prefiller.group, prefiller.rows)
    cut_tiles, partials = None, lse
    if _keys(problem, prefiller.rows) >= 2 * SPLIT_COST.value:
        blocks, heads = _blocks_and_heads(problem, prefiller)
        cuts = most_cuts(blocks, heads)
        cut_tiles, count = lse.new_empty(cuts, PITCH.value, dtype=torch.int32), count + cuts
        count += cuts if problem.batch_invariant else 0  # a part for each slot
        partials = lse.new_empty(2 * cuts, heads, prefiller.rows, problem.v_cache.shape[3] + EXTRA.value)
    return Chunks(lse.new_empty(1 + count, PITCH.value, dtype=torch.int32), count, cut_tiles, partials)


def _blocks_and_heads(problem: CacheProblem, prefiller: Prefiller) -> tuple[int, int]:
    return prefiller.blocks_an_sm * device.current().processors, problem.q.shape[-2] // prefiller.group


def _listing(problem: CacheProblem, prefiller: Prefiller, chunks: Chunks) -> tuple[Any, ...]:
    """The fields of `chunks.Listing`, and the constants of `list_chunks`."""
    cuts = (chunks.entries, 0) if chunks.cut_tiles is None else (chunks.cut_tiles, chunks.cut_tiles.shape[0])
    page = None if problem.block_table is None else problem.k_cache.shape[1]
    pages, tile = (problem.block_table, problem.k_cache.shape[0], page), (prefiller.rows, prefiller.keys)
    return chunks.entries, *cuts, *_blocks_and_heads(problem, prefiller), *pages, prefiller.group, *tile


def _fewest(problem: CacheProblem, rows: int) -> int:
    """So many queries give half of the SMs a tile of the decode kernel each."""
    return max(2 * DRAFT.value, rows * device.current().processors // (2 * int(problem.q.shape[-2])))


def _keys(problem: CacheProblem, rows: int) -> int:
    """The most that a tile can see."""
    stored = problem.length if problem.lengths is None else problem.capacity
    tokens = problem.q.shape[-3]
    return each_call(min, stored + problem.new_tokens, problem.left + tokens, problem.left + rows // problem.group + 2)


def _divide(problem: CacheProblem, decoder: Decoder, chunks: Chunks | None, lse: Tensor) -> Division:
    tokens, group, heads, prefills = problem.q.shape[-3], problem.group, problem.k_cache.shape[2], chunks is not None
    tiles = 0 if prefills and not problem.packed else tile_count(problem, tokens * group, decoder.rows)
    resident, work = BLOCKS_AN_SM * device.current().processors, _keys(problem, decoder.rows) // SPLIT_COST.value
    splits, listed = problem.num_splits or 1, False
    if tiles and problem.num_splits is None:
        if problem.packed:
            listed = prefills or work > 1
        else:
            splits = each_call(_splits, tiles * heads, work, resident, 128)
            ragged = problem.lengths is not None and problem.lengths.numel() > 1
            few = tokens <= DRAFT.value or tokens * problem.batch <= _fewest(problem, decoder.rows)
            listed = ragged and few and splits < work  # else no block has much to read
            if problem.batch_invariant and splits > 1 and not listed:  # a block for each fixed split, unless too many
                splits = split_count(problem, _keys(problem, decoder.rows))
                listed = tiles * heads * splits > 2 * resident
    waves, pieces, partials, width = 1, None, None, problem.v_cache.shape[3] + EXTRA.value
    if listed:
        workers = _splits(int(heads), 4 * resident, resident, 2 * resident // int(heads))
        if work > 1 and problem.batch_invariant:
            waves = WAVES
            if chunks is None:
                partials = lse.new_empty(slot_count(problem, _keys(problem, decoder.rows), heads * width), heads, width)
            else:  # the decodes are merged before the forward kernel starts
                partials = chunks.partials
        elif work > 1:
            partials = lse.new_empty(2 * workers, heads, decoder.rows, width)
        pieces = lse.new_empty(waves * workers + tiles, PITCH.value, dtype=torch.int32)
        tiles, splits = waves * workers, 1
    elif tiles and splits > 1:
        partials = lse.new_empty(splits, lse.numel(), width)

    harmless = problem.limit == problem.capacity or problem.left + tokens <= problem.capacity
    if problem.k is None or (tiles and harmless and not prefills):
        append = Append.ANY_TIME
    else:
        alone = not problem.packed and not listed and tiles * splits == problem.batch
        append = Append.AFTER_READS if alone else Append.APART
    append_tiles = tile_count(problem, problem.new_tokens, APPEND_TOKENS) if append == Append.APART else 0
    maxima = _maxima(problem, lse, bool(append_tiles) or not listed) if problem.packed else None
    return Division(tiles, splits, waves, pieces, partials, append, append_tiles, maxima)


def _maxima(problem: CacheProblem, lse: Tensor, searched: bool) -> Tensor:
    """Where no block reads them, any int32 pointer serves, so that the batch size chooses no variant of a kernel."""
    sections = (problem.batch + 1) // SECTION.value
    if not searched or not sections:
        return lse.view(torch.int32)
    maxima = lse.new_empty(sections, dtype=torch.int32)
    launch(section_maxima, sections, contiguous(problem.cu_seqlens_q), problem.batch, problem.q.shape[-3], maxima)
    return maxima


def _schedule(problem: CacheProblem, decoder: Decoder, division: Division, *chunks: Any) -> None:
    """Without partial results, every tile costs 1, and so none is cut."""
    unit, overhead = 2 * MAX_TOKENS, 1
    fixed: dict[str, int] = {"SPLIT": SPLIT, "WAVES": division.waves} if problem.batch_invariant else {}
    if division.pieces is not None and division.partials is not None:  # the sum of all costs must fit 31 bits
        unit, overhead = UNIT + division.pieces.shape[0] * _keys(problem, decoder.rows) // 2**30, OVERHEAD
        if problem.batch_invariant:
            fixed["slots"] = division.partials.numel() // (problem.k_cache.shape[2] * division.partials.shape[-1])
    blocks = each_call(min, problem.batch, 128) if division.pieces is None else division.tiles // division.waves
    tiling = division.pieces, unit, overhead, problem.group, decoder.rows
    lists = (division.pieces is not None) + bool(chunks)
    launch(schedule, (blocks, lists), *requests(problem), *tiling, *chunks, **fixed, num_warps=8)


@functools.lru_cache(maxsize=1024)
def _splits(blocks: int, work: int, resident: int, most: int) -> int:
    """The count that ends soonest if blocks run in waves of `resident`. `work` is in units of `SPLIT_COST`."""

    def duration(splits: int) -> float:
        return -(-blocks * splits // resident) * (work / splits + 1) + (splits > 1)

    return min(range(1, max(1, min(work, most)) + 1), key=duration)
