"""How the decode kernels of either backend divide a call on a KV cache among blocks."""

import contextlib
import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import device
from ..problem import CacheProblem
from ..recording import each_call
from .arguments import View, view

BLOCKS_AN_SM = 2
SPLIT_COST = 256  # the keys that a block could read in the time that it takes to start and end, or to merge splits
PARTIAL_EXTRA = 4  # floats after a split's unnormalised output: its base-2 row max, its row sum, and padding


class Append(enum.IntEnum):
    """When the new tokens are stored. Attention always reads them from `k` and `v`."""

    ANY_TIME = 0  # no query sees a slot that they overwrite
    AFTER_READS = 1  # one block does all the reading of a sequence's head
    APART = 2  # in a launch of their own


class Division(NamedTuple):
    tiles: int  # of one sequence's and key head's query rows
    splits: int
    append: Append
    partials: Tensor  # float32 `[splits, lse.numel(), Dv + PARTIAL_EXTRA]`; not used with one split


def divide(problem: CacheProblem, rows: int, lse: Tensor) -> Division:
    """For tiles of `rows` rows. A tensor of lengths is not read, so a CUDA graph can replay the call at any length."""
    batch, heads, tokens = lse.shape
    tiles = -(-tokens * problem.group // rows)
    stored = problem.length if problem.lengths is None else problem.capacity
    keys = each_call(min, stored + problem.new_tokens, problem.left + tokens)
    blocks = batch * heads // problem.group * tiles
    resident = BLOCKS_AN_SM * device.current().processors
    splits = problem.num_splits or each_call(_splits, blocks, keys // SPLIT_COST, resident)
    if problem.k is None or (
        tiles and (problem.limit == problem.capacity or problem.left + tokens <= problem.capacity)
    ):
        append = Append.ANY_TIME
    else:
        append = Append.AFTER_READS if tiles * splits == 1 else Append.APART
    shape = splits, lse.numel(), problem.v_cache.shape[3] + PARTIAL_EXTRA
    return Division(tiles, splits, append, lse if splits == 1 else lse.new_empty(shape))


@functools.lru_cache(maxsize=1024)
def _splits(blocks: int, work: int, resident: int) -> int:
    """The count that ends soonest if blocks run in waves of `resident`. `work` is in units of `SPLIT_COST`."""

    def duration(splits: int) -> float:
        return -(-blocks * splits // resident) * (work / splits + 1) + (splits > 1)

    return min(range(1, max(1, min(work, 128)) + 1), key=duration)


@contextlib.contextmanager
def cache_views(problem: CacheProblem) -> Iterator[list[View]]:
    """The two caches, FP8 as bytes. One whose rows are not aligned runs is copied, and copied back after an append."""
    caches = [x.view(torch.uint8) if problem.quantised else x for x in (problem.k_cache, problem.v_cache)]
    views = [view(x, 16 if problem.quantised and x.shape[3] % 16 == 0 else 8) for x in caches]
    yield views
    for cache, used in zip(caches, views, strict=True):
        if problem.k is not None and used.data is not cache:
            cache.copy_(used.data)
