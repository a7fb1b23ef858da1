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
def split_pairs(x: gl.tensor, bits: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The 16-bit `x` without the low `bits` of each pair of columns, and those alone. Selects would unpack them."""
    PTX: gl.constexpr = "{ .reg .b32 m; bmsk.clamp.b32 m, 0, $3; and.b32 m, m, $2; xor.b32 $0, m, $2; mov.b32 $1, m; }"
    high, low = gl.inline_asm_elementwise(PTX, "=r,=r,r,r,r", [x, bits], (x.dtype, x.dtype), True, 2)
    return high, low


@gluon.jit
def pairs_below(end: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """For `split_pairs`: the columns before `end`, which is `[ROWS, 1]` and small."""
    column = columns_of(COLUMNS)[None, :]
    return gl.maximum(16 * (end - (column & 6)) - 16 * (column & ~7), 0)


@gluon.jit
def keep_pairs(x: gl.tensor, start: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """The 16-bit `x`, with zeros outside the columns `[start, stop)`."""
    COLUMNS: gl.constexpr = x.shape[1]
    start, stop = [gl.minimum(gl.maximum(end, 0), COLUMNS) for end in (start, stop)]
    return split_pairs(split_pairs(x, pairs_below(stop, COLUMNS))[1], pairs_below(start, COLUMNS))[0]


@gluon.jit
def shown(call: Call, sequence: Sequence, first: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """`[1, KEYS]`: which keys from `first` the key mask and the pages leave.

    An address for each of a thread's columns would spill, so a warp's lanes look up 32 keys together.
    """
    column, lane = columns_of(KEYS), gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    bits = gl.zeros_like(column)
    for word in gl.static_range((KEYS + 31) // 32):
        keys = uniform(first) + 32 * word + lane
        found = unmasked(call.batching, sizes_of(call), sequence, keys, (keys >= 0) & (keys < sequence.k_end))
        bits = gl.where(column >> 5 == word, gl.sum(found.to(gl.int32) << lane, 0) >> (column & 6), bits)
    return (bits & (1 << (column & 25)) != 0)[None, :]


@gluon.jit
def apply(x: gl.tensor, call: Call, sequence: Sequence, begin: gl.tensor, first: gl.tensor) -> gl.tensor:
    """Masks the scores of the queries from `begin` against the keys from `first`, if they need it."""
    KEYS: gl.constexpr = x.shape[1]
    if on_edge(sequence.keys, begin, begin + ROWS, first, KEYS):
        x = select(of_band(sequence.keys, begin + rows_of(KEYS), first, KEYS), x, HIDDEN)
    if (call.batching.key_mask is not None or call.batching.table is not None) and sequence.holes:
        x = gl.where(shown(call, sequence, first, KEYS), x, HIDDEN)
    return x
