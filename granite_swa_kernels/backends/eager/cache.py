"""Attention over a KV cache. It gathers the visible tokens a piece at a time, for the forward pass."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..problem import FP8, CacheProblem, Problem, check_length, check_ring
from .merging import merge_into
from .passes import forward

PIECE = 2**21  # the most elements of K or V that are gathered or widened at once
_FP8_MAX = torch.finfo(FP8).max


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    if problem.cu_seqlens_q is not None:
        return _packed(problem, problem.cu_seqlens_q.tolist(), out, lse)
    runs = list(_runs(problem))
    for rows, length in runs:
        _check(problem, rows, length)
    for rows, length in runs:
        _attend(problem, rows, length, out[rows], lse[rows])


def _packed(problem: CacheProblem, cu: list[int], out: Tensor, lse: Tensor) -> None:
    """Each sequence is one row of a dense batch, all of whose rows have its q, k and v."""
    for index, (begin, end) in enumerate(itertools.pairwise([0, *cu])):
        if not begin <= end <= len(out):
            raise ValueError(
                f"cu_seqlens_q must rise from 0 to at most {len(out)}, q's rows, and entry {index} is {end}"
            )
    sequences = []
    for row, (length, tokens) in enumerate(zip(problem.read_lengths(), map(slice, cu, cu[1:]), strict=True)):
        if tokens.start < tokens.stop:
            own: dict[str, Any] = {"q": problem.q, "k": problem.k, "v": problem.v}
            own = {name: x[tokens].expand(problem.batch, -1, -1, -1) for name, x in own.items() if x is not None}
            dense = problem._replace(**own, cu_seqlens_q=None)
            _check(dense, slice(row, row + 1), length)
            sequences.append((dense, slice(row, row + 1), length, tokens))
    for padding in (slice(cu[0]), slice(cu[-1], None)):
        out[padding], lse[:, padding] = 0, -math.inf if problem.sinks is None else problem.sinks[:, None]
    for dense, rows, length, tokens in sequences:
        results = [x.new_empty(1, *x.shape) for x in (out[tokens], lse[:, tokens])]
        _attend(dense, rows, length, *results)
        out[tokens], lse[:, tokens] = (x[0] for x in results)


def _runs(problem: CacheProblem) -> Iterator[tuple[slice, int]]:
    """Equally long sequences, as many as fit in a piece."""
    start, piece, new = 0, _piece_tokens(problem), problem.new_tokens
    for length, run in itertools.groupby(problem.read_lengths()):
        stop = start + len(list(run))
        step = max(1, piece // max(1, length + new - _first_seen(problem, length)))
        for row in range(start, stop, step):
            yield slice(row, min(row + step, stop)), length
        start = stop


def _piece_tokens(problem: CacheProblem) -> int:
    _, _, heads, dim = problem.k_cache.shape
    return max(1, PIECE // (heads * max(dim, problem.v_cache.shape[3])))


def _first_seen(problem: CacheProblem, length: int) -> int:
    """Of the tokens in the cache, or `length` if no query sees any."""
    queries = problem.q.shape[1]
    return min(max(length + problem.new_tokens - queries - problem.left, 0), length) if queries else length


def _check(problem: CacheProblem, rows: slice, length: int) -> None:
    """Entries of the block table that the call does not use may hold anything."""
    check_length(length, problem.new_tokens, problem.limit)
    if length > problem.capacity:
        check_ring(problem.left, problem.q.shape[1], problem.new_tokens, problem.capacity)
    if (table := problem.block_table) is None:
        return
    pages, page_size, _, _ = problem.k_cache.shape
    first, end = _first_seen(problem, length), length + problem.new_tokens
    if first < end and (table[rows] >= pages).any():
        used = table[rows, torch.arange(first // page_size, -(-end // page_size), device=table.device) % table.shape[1]]
        if (page := int(used.max())) >= pages:
            raise ValueError(f"block_table names page {page}, and the cache has {pages} pages")


def _attend(problem: CacheProblem, rows: slice, length: int, out: Tensor, lse: Tensor) -> None:
    first, end, new = _first_seen(problem, length), length + problem.new_tokens, _as_stored(problem, rows)
    if new and problem.block_table is None and first % problem.capacity + end - first <= problem.capacity:
        _append(problem, rows, length, new)  # the tokens then lie side by side, and need no copy
        new = []
    edges = [first, *range(first, length, _piece_tokens(problem))[1:], end]
    if len(edges) == 2:
        forward(_piece(problem, rows, first, end, end, new), out, lse)
    else:
        total, part, part_lse = *(torch.empty_like(out, dtype=lse.dtype) for _ in range(2)), torch.empty_like(lse)
        forward(_piece(problem, rows, edges[-2], end, end, new), total, lse)
        for start, stop in itertools.pairwise(edges[:-1]):
            piece = _piece(problem, rows, start, stop, end, [])
            seeing = _queries_that_see(piece)
            piece = piece._replace(q=piece.q[:, seeing], q_offset=piece.q_offset + seeing.start, sinks=None)
            forward(piece, part[:, seeing], part_lse[..., seeing])
            merge_into(total[:, seeing], lse[..., seeing], part[:, seeing], part_lse[..., seeing])
            del piece  # before the next is gathered
        out.copy_(total)
    _append(problem, rows, length, new)


def _queries_that_see(piece: Problem) -> slice:
    """Under a window they are few, which keeps a long prefill linear in its length."""
    return slice(max(-piece.q_offset - piece.right, 0), piece.k.shape[1] + piece.left - piece.q_offset)


def _as_stored(problem: CacheProblem, rows: slice) -> list[Tensor]:
    """The new keys and values as the caches hold them, or nothing."""
    if problem.k is None or problem.v is None:
        return []
    new = [problem.k[rows], problem.v[rows]]
    if not problem.quantised:
        return new
    scaled = (x.float() / scale for x, scale in zip(new, _scales(problem, rows), strict=True))
    return [x.clamp_(-_FP8_MAX, _FP8_MAX).to(FP8) for x in scaled]


def _scales(problem: CacheProblem, rows: slice) -> list[Any]:
    shape = len(problem.q), problem.k_cache.shape[2]
    return [1.0 if x is None else x.expand(shape)[rows, None, :, None] for x in (problem.k_scale, problem.v_scale)]


def _piece(problem: CacheProblem, rows: slice, start: int, stop: int, end: int, new: list[Tensor]) -> Problem:
    """Attention over the tokens `[start, stop)` of `end`. The last of them are `new`, and the others in the cache."""
    q, (index, shown) = problem.q[rows], _slots(problem, rows, start, stop, gathered=bool(new))
    seen = [problem.k_cache[index], problem.v_cache[index]]
    for copy, x in zip(seen, new, strict=False):
        copy[:, stop - start - problem.new_tokens :] = x
    if problem.quantised:
        wide = torch.promote_types(q.dtype, torch.float32)
        seen = [x.to(wide).mul_(scale) for x, scale in zip(seen, _scales(problem, rows), strict=True)]
    if problem.key_mask is not None:
        mask = problem.key_mask[rows, start:stop]
        mask = F.pad(mask, (0, stop - start - mask.shape[1]), value=True)
        shown = mask if shown is None else shown & mask
    options = end - start - q.shape[1], problem.left, problem.right, problem.scale, 0.0, problem.softcap
    return Problem(q, seen[0], seen[1], problem.sinks, shown, None, None, None, None, *options)


def _append(problem: CacheProblem, rows: slice, length: int, new: list[Tensor]) -> None:
    if not new:
        return
    end, lost = length + problem.new_tokens, max(problem.new_tokens - problem.capacity, 0)
    index, present = _slots(problem, rows, length + lost, end)
    for cache, x in zip((problem.k_cache, problem.v_cache), new, strict=True):
        x = x[:, lost:] if lost else x
        if present is None:
            cache[index] = x
        else:
            cache[index[0][present], index[1][present]] = x[present]


def _slots(
    problem: CacheProblem, rows: slice, start: int, stop: int, gathered: bool = False
) -> tuple[tuple[Any, Any], Tensor | None]:
    """An index of the tokens `[start, stop)` into a cache and, if some lack a page, which of them have one.

    A `gathered` index gives a copy, and never a view.
    """
    start, stop = start % problem.capacity, start % problem.capacity + stop - start
    if problem.block_table is None and stop <= problem.capacity and not gathered:
        return (rows, slice(start, stop)), None
    slot = torch.arange(start, stop, device=problem.q.device) % problem.capacity
    if problem.block_table is None:
        return (rows, slot), None
    page_size = problem.k_cache.shape[1]
    page = problem.block_table[rows, slot // page_size]
    within = (slot % page_size).expand_as(page)
    return ((page, within), None) if (present := page >= 0).all() else ((page.clamp(min=0), within), present)
