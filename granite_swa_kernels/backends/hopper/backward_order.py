"""The order of the full backward's work, which decides how much of it L2 serves.

L2 cannot hold a head's q, dO and dQ for long, so the blocks that share them must pass them at the same time. Heads go
in sections: all of a section's heads have their first tile of keys handed out, then their second, and so on.

- Under a window, a section is one head. Neighbouring tiles are two tiles of queries apart, and stay that close by
  taking one query head at a time.
- Otherwise all tiles see the last query, and walk back from there. A section has a few heads, which start together.
- If the sequences are long and alike, a section has an item for each block. Those end apart, and draw the next section
  longest first. Its items then end together, so every other section walks forwards.

All this goes by the item, not by the block that drew it, so that dK and dV are always summed in the same order.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.visibility import Sequence, locate
from . import tiles
from .tiles import Call

KEYS = gl.constexpr(128)  # of an item
FEW_HEADS = gl.constexpr(4)
LONG = gl.constexpr(8)  # tiles; with fewer, the blocks do not stay in step


class Item(NamedTuple):
    sequence: Sequence
    head: gl.tensor
    tile: gl.tensor  # may lie past a packed sequence's end
    forwards: gl.tensor  # whether it goes from the first query to the last
    heads_outside: gl.tensor  # whether it passes all queries of one query head before the next


@gluon.jit
def _place(number: gl.tensor, heads: gl.tensor, count: gl.tensor, size: gl.tensor) -> gl.tuple:
    """The section, head and tile of one of `heads * count` items. The last section also takes the heads left over."""
    last = gl.maximum(heads // size - 1, 0)
    section = gl.minimum(number // count // size, last)
    first = section * size
    number, size = number - first * count, gl.where(section == last, heads - first, size)
    return section, first + number % size, number // size


@gluon.jit
def item(call: Call, number: gl.tensor, heads: gl.tensor, apart: gl.tensor) -> Item:
    """`heads` are those of dk. If the query heads are `apart`, items are few, and a section is a whole sequence."""
    sizes, blocks = tiles.sizes_of(call, number), gl.num_programs(0)
    sequence, tile = locate(call.batching, sizes, number // heads, 1, KEYS, True)
    q_len, k_len = sequence.queries.end - sequence.queries.begin, sequence.k_end - sequence.k_begin
    count = gl.maximum(gl.cdiv(k_len, KEYS), 1)
    windowed = sizes.hi - 2 * q_len // 3 < sizes.lo  # then most work is in tiles that do not see the last query
    filling = gl.maximum((blocks + count // 2) // count, 1)  # the heads that have an item for each block
    alternates = ~windowed & (count >= LONG)
    if call.batching.cu_q is not None:  # a section stays within its sequence, which must be of the mean length
        alternates &= (filling <= heads) & (gl.abs(k_len - sizes.k_len // gl.maximum(sizes.batch, 1)) < KEYS)
    size = gl.where(alternates, filling, gl.minimum(filling, FEW_HEADS))
    size = gl.where(windowed, 1, gl.where(apart, heads, size))
    if call.batching.cu_q is not None:
        indices = sequence.k_end // KEYS - sequence.k_begin // KEYS + 1  # that `locate` gives this sequence
        section, head, tile = _place(tile * heads + number % heads, heads, indices, size)
        section += (sequence.k_begin // KEYS + count // 2) // count * (heads // size)
    else:
        section, head, tile = _place(number, sizes.batch * heads, count, size)
        sequence, head = locate(call.batching, sizes, head // heads * count, 1, KEYS, True)[0], head % heads
    forwards = alternates & (gl.where(apart, number // blocks, section) & 1 != 0)
    return Item(sequence, head, tile, forwards, windowed)
