"""A call's tiles and compiler options: the table's, or the fixed ones of `batch_invariant=True`.

Those go by the architecture, the head dims and the window alone. No table may change them, since `KEYS` decides bits.
"""

from typing import Any

from .. import device, tables
from ..common.splits import fixed_split
from ..declaration import CLASSES, Kernel
from ..problem import CacheProblem, Problem
from ..registry import spelled
from .options import KVCACHE, Tiles

# From sm_90 to sm_110, Triton multiplies tiles of 64 rows or more with other instructions than smaller ones.
WARPGROUP_MMA, WARPGROUP_ROWS = range(90, 120), 64
_WITH_WARPGROUPS = {
    ("window", 64): Tiles(128, 32, 8, 3, maxnreg=128),
    ("window", 128): Tiles(128, 32, 8, 3),
    ("full", 64): Tiles(128, 64, 8, 3),
    ("full", 128): Tiles(128, 64, 8, 3),
}
_WITH_WARPS = {
    ("window", 64): Tiles(64, 32, 2, 2),
    ("window", 128): Tiles(128, 32, 4, 3),
    ("full", 64): Tiles(64, 32, 2, 2),
    ("full", 128): Tiles(64, 64, 4, 2),
}
_WIDE_HEADS, _FP8 = Tiles(64, 32, 4, 2), Tiles(128, 32, 8, 3)


def tiles_of(kernel: Kernel[Tiles], problem: Problem | CacheProblem, work: str | None = None) -> Tiles:
    """Of the forward kernel or the decode kernel."""
    if not problem.batch_invariant:
        return tables.options(kernel, problem, work)
    kind = CLASSES[tables.class_of(problem, tables.prefill_work(problem))]
    if not kind.light:
        tiles = _WIDE_HEADS
    elif device.current().capability in WARPGROUP_MMA:
        tiles = _WITH_WARPGROUPS[kind.work, kind.dim]
    else:
        tiles = _FP8 if isinstance(problem, CacheProblem) and problem.quantised else _WITH_WARPS[kind.work, kind.dim]
    if kernel is not KVCACHE:
        return tiles
    return Tiles(16, tiles.KEYS, 4, 2 if not kind.light else 5 if tiles.KEYS == 32 else 3, maxnreg=255)


def keywords(problem: Problem | CacheProblem, tiles: Tiles) -> dict[str, Any]:
    """For the launch of either kernel."""
    return spelled(tiles) | arithmetic(problem)


def arithmetic(problem: Problem | CacheProblem) -> dict[str, Any]:
    return {"SPLIT": fixed_split(problem), "enable_fp_fusion": False} if problem.batch_invariant else {}


def fewest_rows(problem: CacheProblem) -> int:
    """Of a tile of the decode kernel, so that it multiplies as the forward kernel does."""
    return WARPGROUP_ROWS if problem.batch_invariant and device.current().capability in WARPGROUP_MMA else 0
