"""Masks of accumulator tiles, as one word of bits for each of a thread's rows.

A thread has two of every eight columns, so a word covers 128. Each score then costs a test and a select, half of
what `visibility.restrict` takes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import HIDDEN
from ..common.visibility import Band, Sequence, bounds, on_edge, unmasked
from .registers import uniform
from .tiles import ROWS, Call, columns_of, rows_of, sizes_of


@gluon.jit
def _count_below(end: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """How many of the thread's columns lie before `end`. Bits 1 and 2 of a column are the thread's own."""
    end = gl.minimum(gl.maximum(end, 0), COLUMNS) - (columns_of(COLUMNS)[None, :] & 6)
    return 2 * (end >> 3) + gl.minimum(end & 7, 2)


@gluon.jit
def between(start: gl.tensor, stop: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The columns `[start, stop)`, which must not be reversed. Each end is a scalar or `[ROWS, 1]`."""
    gl.static_assert(COLUMNS <= 128)
    first, last = _count_below(start, COLUMNS), _count_below(stop, COLUMNS)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, $1, $2;", "=r,r,r", [first, last - first], gl.int32, True, 1)


@gluon.jit
def of_band(band: Band, i: gl.tensor, first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The columns from position `first` that each row's position `i` meets."""
    start, stop = bounds(band, i[:, None])
    return between(start - first, stop - first, COLUMNS)


@gluon.jit
def select(bits: gl.tensor, x: gl.tensor, other: gl.tensor) -> gl.tensor:
    column = columns_of(bits.shape[1])[None, :]
    return gl.where(bits & (1 << 2 * (column >> 3) + (column & 1)) != 0, x, other)


@gluon.jit
def without_holes(x: gl.tensor, call: Call, sequence: Sequence, first: gl.tensor) -> gl.tensor:
    """Masks the scores of the keys from `first` by the key mask, or by their pages."""
    column = columns_of(x.shape[1])
    if call.batching.table is None:
        keys = (uniform(first) + (column & 6)) + (column & ~6)  # in this order, or every column is held in a register
        shown = unmasked(call.batching, call.sizes, sequence, keys, (keys >= 0) & (keys < sequence.k_end))
    else:  # an address for each of a thread's columns would spill, so a warp's lanes look up 32 keys together
        lane, bits = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0])), gl.zeros_like(column)
        for word in gl.static_range(x.shape[1] // 32):
            keys = uniform(first) + 32 * word + lane
            found = unmasked(call.batching, sizes_of(call), sequence, keys, (keys >= 0) & (keys < sequence.k_end))
            bits = gl.where(column >> 5 == word, gl.sum(found.to(gl.int32) << lane, 0) >> (column & 6), bits)
        shown = bits & (1 << (column & 25)) != 0
    return gl.where(shown[None, :], x, HIDDEN)


@gluon.jit
def apply(x: gl.tensor, call: Call, sequence: Sequence, begin: gl.tensor, first: gl.tensor) -> gl.tensor:
    """Masks the scores of the queries from `begin` against the keys from `first`, if they need it."""
    KEYS: gl.constexpr = x.shape[1]
    if on_edge(sequence.keys, begin, begin + ROWS, first, KEYS):
        x = select(of_band(sequence.keys, begin + rows_of(KEYS), first, KEYS), x, HIDDEN)
    if (call.batching.key_mask is not None or call.batching.table is not None) and sequence.holes:
        x = without_holes(x, call, sequence, first)
    return x
