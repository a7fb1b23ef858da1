"""Cuts a problem into blocks of query rows, each with the range of keys that those rows can see."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import MAX_OFFSET, Problem

# Scores in a block, over all its heads and sequences, that are enough to hide the cost of calling each op.
_ENOUGH_SCORES = 2**18
# Short packed sequences of one shape are gathered into a batch of up to this many rows and keys.
_SHORT, _GATHERED = 32, 256


class Band(NamedTuple):
    """Consecutive rows of one sequence. Row `r` sees the keys `r + low` to `r + high` that exist."""

    rows: int
    keys: int
    low: int
    high: int


class Block(NamedTuple):
    """Every row has a key in the band, and every key is in some row's band.

    No block holds two sequences: a weight of 0 would not keep one's NaN from the other.
    """

    rows: slice
    keys: slice
    band: Band


class Span(NamedTuple):
    """Batch entries with the same blocks. `keys` covers the keys of all the blocks."""

    batch: slice
    keys: slice
    blocks: list[Block]
    row_index: Tensor | None = None  # [sequences, tokens]: the packed rows to gather as the batch
    key_index: Tensor | None = None


def spans(problem: Problem) -> Iterator[Span]:
    """Rows and keys that are in no block see nothing and are never seen. Packed input is a batch of one."""
    tokens, slots = problem.q.shape[-3], problem.k.shape[-3]
    if problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None:
        yield from _packed(problem, problem.cu_seqlens_q.clamp(0, tokens), problem.cu_seqlens_k.clamp(0, slots))
        return

    batch = problem.q.shape[0]
    offsets = [problem.q_offset] * batch if problem.q_offsets is None else problem.q_offsets.expand(batch).tolist()
    start = 0
    for offset, run in itertools.groupby(offsets):
        stop = start + len(list(run))
        if blocks := _blocks(problem, 0, tokens, 0, slots, min(max(offset, -MAX_OFFSET), MAX_OFFSET)):
            band = blocks[-1].band
            # Batching copies k and v, which costs about as much as a few more rows.
            step = max(1, _ENOUGH_SCORES // ((blocks[0].band.rows + 16) * band.keys * problem.q.shape[-2]))
            for first in range(start, stop, step):
                yield _span(slice(first, min(first + step, stop)), blocks)
        start = stop


def _packed(problem: Problem, cu_q: Tensor, cu_k: Tensor) -> Iterator[Span]:
    alike: dict[tuple[int, int], list[tuple[int, int]]] = {}  # the first rows and keys of the sequences of each shape
    for (row, key), (row_stop, key_stop) in itertools.pairwise(zip(cu_q.tolist(), cu_k.tolist(), strict=True)):
        if row < row_stop and key < key_stop:
            alike.setdefault((row_stop - row, key_stop - key), []).append((row, key))
    for (rows, keys), starts in alike.items():
        if len(starts) == 1 or max(rows, keys) > _SHORT:
            for row, key in starts:
                yield _span(slice(0, 1), _blocks(problem, row, row + rows, key, key + keys, key + keys - row - rows))
            continue
        blocks, tokens = _blocks(problem, 0, rows, 0, keys, keys - rows), torch.arange(_SHORT, device=cu_q.device)
        for part in cu_q.new_tensor(starts).split(_GATHERED // max(rows, keys)):
            yield _span(slice(0, 1), blocks, part[:, :1] + tokens[:rows], part[:, 1:] + tokens[:keys])


def _span(batch: slice, blocks: list[Block], *indices: Tensor) -> Span:
    return Span(batch, slice(blocks[0].keys.start, blocks[-1].keys.stop), blocks, *indices)


def _blocks(problem: Problem, row_start: int, row_stop: int, key_start: int, key_stop: int, offset: int) -> list[Block]:
    """The blocks of one sequence, whose row `r` sits at slot `r + offset`."""
    if key_stop <= key_start:
        return []
    low, high = offset - problem.left, offset + problem.right
    row_start, row_stop = max(row_start, key_start - high), min(row_stop, key_stop - low)
    step = _rows_per_block(problem, min(problem.width, key_stop - key_start))
    blocks = []
    for row in range(row_start, row_stop, step):
        rows = min(step, row_stop - row)
        key = max(key_start, row + low)
        keys = min(key_stop, row + rows + high) - key
        band = Band(rows, keys, max(row + low - key, 1 - rows), min(row + high - key, keys - 1))
        blocks.append(Block(slice(row, row + rows), slice(key, key + keys), band))
    return blocks


def _rows_per_block(problem: Problem, width: int) -> int:
    """A block of `n` rows computes `n - 1` hidden scores a row, but a larger one makes better matrix products."""
    if not problem.q.is_cpu:
        return 256
    rows = 32 if width <= 512 else 64
    return rows if problem.q.shape[-2] >= 8 else 2 * rows
