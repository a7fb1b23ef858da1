"""The Triton kernels' tiles, and those that `tune` may choose. One that does not fit a GPU is dropped there."""

from collections.abc import Callable
from typing import NamedTuple

from ..declaration import Kernel, ProblemClass


class Tiles(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None
    TAIL: int = 0  # of the dQ kernel alone


def _tiles(*tiles: tuple[int, int, int, int], maxnreg: int | None = None, TAIL: int = 0) -> list[Tiles]:
    return [Tiles(*tile, maxnreg, TAIL) for tile in tiles]


def _by_work(heavy: list[Tiles], **light: list[Tiles]) -> Callable[[ProblemClass], list[Tiles]]:
    return lambda kind: light.get(kind.work, []) if kind.light else heavy


def _of_caches(light: list[Tiles], heavy: list[Tiles]) -> Callable[[ProblemClass], list[Tiles]]:
    return lambda kind: [] if kind.work != "decode" else light if kind.light else heavy


_FORWARD = _by_work(
    _tiles((16, 16, 8, 1), (32, 32, 8, 2), (64, 32, 8, 2), (32, 32, 4, 2)),
    window=_tiles((128, 32, 8, 3), (128, 64, 8, 3), (128, 32, 4, 3), (64, 64, 4, 2), (64, 32, 2, 2))
    + _tiles((128, 32, 8, 3), (128, 16, 8, 4), maxnreg=128)
    + _tiles((64, 32, 4, 3), maxnreg=168),
    full=_tiles((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 2), (256, 64, 8, 3))
    + _tiles((128, 32, 4, 3), (64, 32, 2, 2))
    + _tiles((128, 32, 8, 4), (128, 64, 8, 2), maxnreg=128),
    decode=_tiles((16, 64, 4, 2), (16, 64, 4, 4), (16, 128, 4, 3), (64, 128, 4, 3)),
)
_DQ = _by_work(
    _tiles((16, 16, 8, 1), (32, 16, 8, 2), (32, 32, 8, 1), (64, 32, 4, 2)),
    window=_tiles((64, 128, 4, 1), (128, 128, 8, 1), TAIL=64) + _tiles((64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 4, 2)),
    full=_tiles((128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 2), (64, 32, 4, 2), (128, 32, 4, 2)),
)
_DKV = _by_work(
    _tiles((16, 16, 8, 1), (16, 32, 8, 1), (32, 32, 8, 2), (32, 64, 8, 2)),
    window=_tiles((32, 64, 4, 3), (32, 64, 4, 4), (64, 64, 4, 2), (32, 64, 8, 2)),
    full=_tiles((64, 128, 8, 3), (32, 128, 8, 4), (64, 64, 4, 2), (32, 64, 4, 3)),
)
_KVCACHE = _of_caches(
    _tiles((16, 64, 4, 3), (16, 64, 4, 4), (16, 128, 8, 2), (16, 32, 4, 4), maxnreg=255),
    _tiles((16, 16, 8, 1), (16, 32, 8, 2), (16, 32, 4, 2)),
)
_CHUNK = _of_caches(_tiles((128, 32, 8, 3), (128, 64, 8, 3)), _tiles((16, 16, 8, 1), (32, 16, 8, 2), (32, 32, 8, 2)))

FORWARD = Kernel("triton.forward", "forward", Tiles, _FORWARD)
DQ = Kernel("triton.dq", "backward", Tiles, _DQ)
DKV = Kernel("triton.dkv", "backward", Tiles, _DKV)
KVCACHE = Kernel("triton.kvcache", "kvcache", Tiles, _KVCACHE)
CHUNK = Kernel("triton.chunk", "kvcache", Tiles, _CHUNK)  # for query rows that do not fit one tile of KVCACHE
# The forward kernel on an FP8 cache, where it needs registers to widen K and V. `tune` times no FP8.
FP8_FORWARD = Kernel("triton.fp8", "kvcache", Tiles, lambda kind: [])
KERNELS = FORWARD, DQ, DKV, KVCACHE, CHUNK
