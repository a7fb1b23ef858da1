"""Overlays the two triangles at the ends of a window of 128 keys in one tile.

`SIZE` queries see the keys of `128 // SIZE + 1` tiles of `SIZE` keys. Query `i` may see the newest tile up to column
`i`, and the oldest tile only after it. `query` holds each row's `i`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import HIDDEN
from ..common.visibility import Sequence, reach
from . import masks, registers, tiles
from .tiles import Call

WIDTH = gl.constexpr(128)


@gluon.jit
def up_to_diagonal(query: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """`column % 16 <= query % 16`, by blocks of 8. LLVM can then tell that most of a thread's tests are the same."""
    column, row = tiles.columns_of(SIZE)[None, :], query[:, None]
    return gl.where(column & 8 == row & 8, column & 7 <= row & 7, column & 8 < row & 8)


@gluon.jit
def overlay(oldest: gl.tensor, newest: gl.tensor, query: gl.tensor) -> gl.tensor:
    SIZE: gl.constexpr = newest.shape[1]
    column = tiles.columns_of(SIZE)[None, :] >> 4
    row = (query[:, None] >> 4) + registers.uniform(gl.to_tensor(0))  # made afresh, not kept in predicates
    return gl.where(gl.where(column == row, up_to_diagonal(query, SIZE), column < row), newest, oldest)


@gluon.jit
def separate(x: gl.tensor, query: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The oldest and the newest tile of the 16-bit `x`, each with zeros in the other's triangle."""
    end = query[:, None] + 1 + registers.uniform(gl.to_tensor(0))  # or the masks are held from one head to the next
    return masks.split_pairs(x, masks.pairs_below(end, x.shape[1]))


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
    """Masks the scores of the overlaid tile and of the middle one."""
    SIZE: gl.constexpr = x[0].shape[1]
    keys, token, start = sequence.keys, begin + query, first_key(sequence.keys.hi, begin)
    ends = masks.of_band(keys, token, start, SIZE) | masks.of_band(keys, token, start + WIDTH, SIZE)
    ends = masks.select(ends, x[0], HIDDEN)
    middle = masks.select(masks.of_band(keys, token, start + SIZE, SIZE), x[1], HIDDEN)
    if (call.batching.key_mask is not None or call.batching.table is not None) and sequence.holes:
        oldest, newest = masks.shown(call, sequence, start, SIZE), masks.shown(call, sequence, start + WIDTH, SIZE)
        ends = gl.where(overlay(oldest, newest, query), ends, HIDDEN)
        middle = gl.where(masks.shown(call, sequence, start + SIZE, SIZE), middle, HIDDEN)
    return ends, middle
