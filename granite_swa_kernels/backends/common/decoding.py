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

from .. import device
from ..problem import MAX_TOKENS, CacheProblem
from ..recording import each_call
from .arguments import MAX_TOKEN_STRIDE, View, contiguous, matrix_strides, view
from .launching import launch
from .pieces import PITCH, SECTION, section_maxima
from .schedule import DRAFT, schedule
from .visibility import Batching, Sizes

BLOCKS_AN_SM = 2
SPLIT_COST = 256  # the keys that a block could read in the time that it takes to start and end, or to merge splits
UNIT, OVERHEAD = 16, 4  # a schedule cuts between units of keys, and a block moves on to a tile in the time of so many
PARTIAL_EXTRA = 4  # floats after a split's unnormalised output: its base-2 row max, its row sum, and padding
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
    pieces: Tensor | None  # from `schedule`
    partials: Tensor | None  # float32 rows of `Dv + PARTIAL_EXTRA`: [splits, the LSE's] or [slots, Hkv, a tile's]
    append: Append
    append_tiles: int
    maxima: Tensor | None  # for `pieces.find`, if the call is packed


class Decoder(NamedTuple):
    rows: int  # of a tile
    launch: Callable[[CacheProblem, Tensors, Division], None]  # also merges and appends


class Prefiller(NamedTuple):
    rows: int  # of a tile
    group: int  # rows for each token
    launch: Callable[[CacheProblem, Tensors, Tensor, int], None]  # takes the list of chunks, and its most tiles


def run(problem: CacheProblem, out: Tensor, lse: Tensor, decoder: Decoder, prefiller: Prefiller) -> None:
    """A tensor whose rows are not aligned runs is copied, and copied back if the kernels write it."""
    if not problem.batch:  # the scales may then be empty, and packed rows in no sequence would read one
        problem = problem._replace(k_scale=None, v_scale=None)
    caches = [x.view(torch.uint8) if problem.quantised else x for x in (problem.k_cache, problem.v_cache)]
    most = MAX_TOKEN_STRIDE if problem.block_table is None else 2**32  # in pages, each token has a 64-bit address
    k_cache, v_cache = (view(x, 16 if problem.quantised and x.shape[3] % 16 == 0 else 8, most) for x in caches)
    tensors = Tensors(view(problem.q), k_cache, v_cache, view(out), lse)
    prefills = has_chunks(problem, decoder.rows)
    division = _divide(problem, decoder, prefills, lse)
    if prefills or division.pieces is not None:
        problem = aligned(problem)
    chunks = _empty_chunks(problem, prefiller, lse) if prefills else None
    if chunks is not None:
        page = None if problem.block_table is None else problem.k_cache.shape[1]
        checks = problem.block_table, problem.k_cache.shape[0], _fewest(problem, decoder.rows), page
        _schedule(problem, decoder, division, chunks, *checks, prefiller.group, prefiller.rows)
    elif division.pieces is not None:
        _schedule(problem, decoder, division)
    decoder.launch(problem, tensors, division)
    if chunks is not None:
        prefiller.launch(problem, tensors, chunks, chunks.shape[0] - 1)
    for given, used in zip((out, *caches), (tensors.out, k_cache, v_cache), strict=True):
        if used.data is not given and (given is out or problem.k is not None):
            given.copy_(used.data)


def has_chunks(problem: CacheProblem, rows: int) -> bool:
    """Whether a forward kernel is launched. It takes all of a dense call, and what `schedule` gives it of a packed one.

    It does not split keys, so the decode kernel, with tiles of `rows` rows, keeps what would leave most SMs idle.
    """
    tokens = problem.q.shape[-3]
    if problem.num_splits is not None or problem.key_mask is not None or problem.limit != problem.capacity:
        return False
    if not problem.batch:  # only padding, and perhaps no cache to describe to TMA
        return False
    if not problem.packed:
        return tokens > DRAFT.value and tokens * problem.batch > _fewest(problem, rows)
    if problem.left < SPLIT_COST and tokens * problem.group <= 64 * problem.batch:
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


def batching(problem: CacheProblem, chunks: Tensor) -> Batching:
    page = None if problem.block_table is None else tl.constexpr(int(problem.k_cache.shape[1]))
    return Batching(None, None, None, problem.cu_seqlens_q, None, chunks, problem.block_table, page)


def tile_count(problem: CacheProblem, rows: int, tile: int) -> int:
    """The number of indices that `pieces.find` takes, for a token axis of `rows` rows."""
    if problem.packed:
        return problem.batch + 2 + (rows - 1) // tile if rows else 0
    return -(-rows // tile) * problem.batch


def _empty_chunks(problem: CacheProblem, prefiller: Prefiller, lse: Tensor) -> Tensor:
    """A header, and a piece for each tile that there can be."""
    tokens = problem.q.shape[-3]
    if problem.packed:  # each chunk may end in a part of a tile
        ends = each_call(min, problem.batch + 2, tokens // DRAFT.value)
        count = tokens * prefiller.group // prefiller.rows + ends
    else:
        count = tile_count(problem, tokens * prefiller.group, prefiller.rows)
    return lse.new_empty(1 + count, PITCH.value, dtype=torch.int32)


def _fewest(problem: CacheProblem, rows: int) -> int:
    """With more queries than this, the forward kernel on part of the GPU beats the decode kernel on all of it."""
    return max(2 * DRAFT.value, rows * device.current().processors // (2 * int(problem.q.shape[-2])))


def _keys(problem: CacheProblem, rows: int) -> int:
    """The most that a tile can see."""
    stored = problem.length if problem.lengths is None else problem.capacity
    tokens = problem.q.shape[-3]
    return each_call(min, stored + problem.new_tokens, problem.left + tokens, problem.left + rows // problem.group + 2)


def _divide(problem: CacheProblem, decoder: Decoder, prefills: bool, lse: Tensor) -> Division:
    tokens, group, heads = problem.q.shape[-3], problem.group, problem.k_cache.shape[2]
    tiles = 0 if prefills and not problem.packed else tile_count(problem, tokens * group, decoder.rows)
    resident, work = BLOCKS_AN_SM * device.current().processors, _keys(problem, decoder.rows) // SPLIT_COST
    splits, listed = problem.num_splits or 1, False
    if tiles and problem.num_splits is None:
        if problem.packed:
            listed = prefills or work > 1
        else:
            splits = each_call(_splits, tiles * heads, work, resident, 128)
            ragged = problem.lengths is not None and problem.lengths.numel() > 1
            listed = ragged and tokens <= DRAFT.value and splits < work  # else no block has much to read
    pieces, partials, width = None, None, problem.v_cache.shape[3] + PARTIAL_EXTRA
    if listed:
        workers = _splits(int(heads), 4 * resident, resident, 2 * resident // int(heads))
        pieces = lse.new_empty(workers + tiles, PITCH.value, dtype=torch.int32)
        tiles, splits = workers, 1
        partials = lse.new_empty(2 * workers, heads, decoder.rows, width) if work > 1 else None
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
    return Division(tiles, splits, pieces, partials, append, append_tiles, maxima)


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
    if division.pieces is not None and division.partials is not None:  # the sum of all costs must fit 31 bits
        unit, overhead = UNIT + division.pieces.shape[0] * _keys(problem, decoder.rows) // 2**30, OVERHEAD
    blocks = each_call(min, problem.batch, 128) if division.pieces is None else division.tiles
    tiling = division.pieces, unit, overhead, problem.group, decoder.rows
    launch(schedule, blocks, *requests(problem), *tiling, *chunks, num_warps=8)


@functools.lru_cache(maxsize=1024)
def _splits(blocks: int, work: int, resident: int, most: int) -> int:
    """The count that ends soonest if blocks run in waves of `resident`. `work` is in units of `SPLIT_COST`."""

    def duration(splits: int) -> float:
        return -(-blocks * splits // resident) * (work / splits + 1) + (splits > 1)

    return min(range(1, max(1, min(work, most)) + 1), key=duration)
