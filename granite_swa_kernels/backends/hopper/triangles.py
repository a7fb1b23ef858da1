"""Overlays the two triangles at the ends of a window of 128 keys in one tile.

`SIZE` queries see the keys of `128 // SIZE + 1` tiles of `SIZE` keys. Query `i` may see the newest tile up to column
`i`, and the oldest tile only after it. `query` holds each row's `i`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.visibility import Sequence, reach
from . import registers, tiles
from .tiles import Call

WIDTH = gl.constexpr(128)


@gluon.jit
def in_newest(query: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """`column <= query`, by blocks of 16 and of 8. LLVM can then tell that most of a thread's tests are the same."""
    column, row = tiles.columns_of(SIZE)[None, :], query[:, None]
    block = (row >> 4) + registers.uniform(gl.to_tensor(0))  # made afresh, not kept in predicates
    within = gl.where(column & 8 == row & 8, column & 7 <= row & 7, column & 8 < row & 8)
    return gl.where(column >> 4 == block, within, column >> 4 < block)


@gluon.jit
def overlay(oldest: gl.tensor, newest: gl.tensor, query: gl.tensor) -> gl.tensor:
    return gl.where(in_newest(query, newest.shape[1]), newest, oldest)


@gluon.jit
def separate(x: gl.tensor, query: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The oldest and the newest tile, each with zeros in the other's triangle."""
    newest = in_newest(query, x.shape[1])
    return gl.where(newest, 0.0, x), gl.where(newest, x, 0.0)


@gluon.jit
def first_key(hi: gl.tensor, begin: gl.tensor) -> gl.tensor:
    """Where the oldest tile of the queries from `begin` starts."""
    return begin + hi - 1 - WIDTH


@gluon.jit
def needs_mask(sequence: Sequence, begin: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """Away from a sequence's ends, the overlay is all the mask that a window of 128 needs."""
    start, end = reach(sequence.keys, begin, begin + SIZE)
    return (end - start < WIDTH + SIZE - 1) | sequence.holes


@gluon.jit
def apply_mask(x: gl.tuple, call: Call, sequence: Sequence, begin: gl.tensor, query: gl.tensor) -> gl.tuple:
    """Masks the scores of the overlaid tile, which comes first, and of the tiles in the middle."""
    SIZE: gl.constexpr = x[0].shape[1]
    start = first_key(sequence.keys.hi, begin)
    oldest = tiles.apply_mask(x[0], call, sequence, begin, start, query, SIZE)
    masked: gl.tuple = (
        overlay(oldest, tiles.apply_mask(x[0], call, sequence, begin, start + WIDTH, query, SIZE), query),
    )
    for i in gl.static_range(1, len(x)):
        masked += (tiles.apply_mask(x[i], call, sequence, begin, start + i * SIZE, query, SIZE),)
    return masked
