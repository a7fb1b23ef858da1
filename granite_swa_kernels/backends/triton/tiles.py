"""Loads, stores and scores of tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import View
from ..common.softmax import LOG2E, NO_MAX, SLACK, at_most_one, rounded_product
from ..common.visibility import Batching, Sequence, Sizes, locate, reach, unmasked


class Scoring(NamedTuple):
    """The logit is `scale * x`, with `x = q . k`, times `gain` if given, through tanh if `capped` is given.

    `scale` is positive, so a row's largest `x` is its largest logit.
    """

    scale: tl.tensor
    gain: tl.tensor
    capped: tl.tensor
    dropout_p: tl.tensor
    seed: tl.tensor


class Rows(NamedTuple):
    """A tile of queries: consecutive (token, head of the group) pairs, so the whole group shares each load of K."""

    token: tl.tensor  # [ROWS]
    head: tl.tensor  # [ROWS]
    valid: tl.tensor  # [ROWS]
    batch_head: tl.tensor  # [ROWS], batch * heads + head
    index: tl.tensor  # [ROWS], into the LSE
    begin: tl.tensor  # the tokens that the tile touches
    end: tl.tensor
    start: tl.tensor  # the keys that they see
    stop: tl.tensor
    kv_head: tl.tensor


class TilePointers(NamedTuple):
    """Where a tile lies in memory. Its head dim is widened to a power of two."""

    pointers: tl.tensor
    mask: tl.tensor


class Keys(NamedTuple):
    """A tile of keys. Those that no row sees may hold NaN in memory, and are zero here."""

    first: tl.tensor
    column: tl.tensor  # [KEYS], counted from `first`
    k: tl.tensor  # [KEYS, DIM]
    v: tl.tensor  # [KEYS, V_DIM]


class Running(NamedTuple):
    """An online softmax: the keys so far weigh `row_sum * 2 ** row_max`, and `acc` is their output on that scale."""

    row_max: tl.tensor  # [ROWS]
    row_sum: tl.tensor  # [ROWS]
    acc: tl.tensor  # [ROWS, V_DIM]


@triton.jit
def block_number(batching: Batching, sizes: Sizes) -> tl.tensor:
    """Blocks go backwards through the tokens, so the longest causal rows start first.

    On a cache the grid is for the most chunks that there can be. The blocks left over come last, and get less than 0.
    """
    blocks = tl.num_programs(0) if batching.chunks is None else tl.load(batching.chunks) * sizes.heads
    return blocks - 1 - tl.program_id(0)


@triton.jit
def query_tile(batching: Batching, sizes: Sizes, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tuple[Sequence, Rows]:
    """This block's queries."""
    block = block_number(batching, sizes)
    kv_head = block % sizes.heads
    sequence, tile = locate(batching, sizes, block // sizes.heads, GROUP, ROWS, False)
    return sequence, rows_of(sequence, tile, kv_head, sizes, batching.cu_q is not None, GROUP, ROWS)


@triton.jit
def rows_of(
    sequence: Sequence,
    tile: tl.tensor,
    kv_head: tl.tensor,
    sizes: Sizes,
    PACKED: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> Rows:
    row = tile * ROWS + tl.arange(0, ROWS)
    token = sequence.queries.begin + row // GROUP
    head = kv_head * GROUP + row % GROUP
    begin = sequence.queries.begin + tile * ROWS // GROUP
    end = tl.minimum(sequence.queries.begin + (tile * ROWS + ROWS - 1) // GROUP + 1, sequence.queries.end)
    start, stop = reach(sequence.keys, begin, end)
    batch_head = sequence.batch.to(tl.int64) * (0 if PACKED else 1) * sizes.heads * GROUP + head
    valid = token < end
    return Rows(token, head, valid, batch_head, batch_head * sizes.q_len + token, begin, end, start, stop, kv_head)


@triton.jit
def steps(start: tl.tensor, stop: tl.tensor, TILE: tl.constexpr, REPEATS: tl.constexpr) -> tl.tensor:
    """The length of a loop over tiles. It is at least 1: ptxas serialises the matmuls of a loop that may not run."""
    return tl.maximum(tl.cdiv(stop - start, TILE) * REPEATS, 1)


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def at_rows(x: View, sequence: Sequence, rows: Rows, DIM: tl.constexpr) -> TilePointers:
    row = sequence.batch.to(tl.int64) * x.batch + rows.head.to(tl.int64) * x.head + rows.token.to(tl.int64) * x.token
    return place(x.data, row, rows.valid, DIM)


@triton.jit
def at_run(
    x: View, sequence: Sequence, head: tl.tensor, first: tl.tensor, valid: tl.tensor, DIM: tl.constexpr
) -> TilePointers:
    """Consecutive tokens of one head. Only the scalar start is 64-bit and changes from one tile to the next."""
    start = sequence.batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head + first.to(tl.int64) * x.token
    return place(x.data + tl.multiple_of(start, 8), tl.arange(0, valid.shape[0]) * x.token, valid, DIM)


@triton.jit
def place(base: tl.tensor, row: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> TilePointers:
    """Each `row` must be a multiple of 16 bytes, or of 8 where a row's own length is not one of 16."""
    STEP: tl.constexpr = min(128 // base.dtype.element_ty.primitive_bitwidth, DIM & -DIM)
    column = tl.arange(0, padded(DIM))[None, :]
    mask = valid[:, None]
    if padded(DIM) != DIM:
        mask &= column < DIM
    offset = tl.multiple_of(row, STEP)[:, None] + column
    if offset.dtype == tl.int32:  # without a sign, it takes one register and not two
        offset = offset.to(tl.uint32).to(tl.int64)
    return TilePointers(base + offset, mask)


@triton.jit
def load(place: TilePointers) -> tl.tensor:
    return tl.load(place.pointers, place.mask, 0.0)


@triton.jit
def store(place: TilePointers, tile: tl.tensor) -> None:
    tl.store(place.pointers, tile, place.mask)


@triton.jit
def within(column: tl.tensor, first: tl.tensor, start: tl.tensor, stop: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Which of the keys `first + column` are in `[start, stop)`. Only an `ALIGNED` tile can begin before `start`."""
    return (column + (first - start)).to(tl.uint32) < (stop - start).to(tl.uint32) if ALIGNED else column < stop - first


@triton.jit
def opaque(shown: tl.tensor) -> tl.tensor:
    """`shown`, through a reduction that costs nothing. Triton reorders a product's terms if it finds a load of bytes,
    such as a key mask's, behind an operand, and it does not look past a reduction.
    """
    return tl.max(shown.to(tl.int32)[:, None], 1) != 0


@triton.jit
def load_keys(
    k: View,
    v: View,
    batching: Batching,
    sizes: Sizes,
    sequence: Sequence,
    rows: Rows,
    first: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> Keys:
    column = tl.arange(0, KEYS)
    shown = unmasked(batching, sizes, sequence, first + column, within(column, first, rows.start, rows.stop, ALIGNED))
    if ALIGNED and batching.key_mask is not None:
        shown = opaque(shown)
    k_tile = load(at_run(k, sequence, rows.kv_head, first, shown, DIM))
    return Keys(first, column, k_tile, load(at_run(v, sequence, rows.kv_head, first, shown, V_DIM)))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where the closed form cancels, the Taylor series is exact to float32."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def scores(a: tl.tensor, b: tl.tensor, scoring: Scoring, PRECISION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` for each row of `a` against each row of `b`, and its derivative by the dot product."""
    x = tl.dot(a, tl.trans(b), input_precision=PRECISION)
    slope = 1.0
    if scoring.gain is not None:
        x *= scoring.gain
        slope = scoring.gain
    if scoring.capped is not None:
        x = _tanh(x)
        slope = slope * (1 - x * x)
    return x, slope


@triton.jit
def weights_from(exponent: tl.tensor, lse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The backward pass's weights, from base-2 logits less `softmax.base2`. One within rounding of the LSE weighs 1."""
    if dtype == tl.float32:
        p = tl.where(exponent > -SLACK / 2 * tl.abs(lse), 1.0, tl.exp2(exponent))
    else:
        p = at_most_one(tl.exp2(exponent))
    return p


@triton.jit
def add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Without tensor cores, `acc` would be rounded after every term, so each product is first summed by itself."""
    if PRECISION == "ieee":  # Triton would fold a plain sum back into the dot
        acc = tl.fma(tl.dot(a.to(b.dtype), b, input_precision=PRECISION), 1.0, acc)
    else:
        acc = tl.dot(a.to(b.dtype), b, acc, input_precision=PRECISION)
    return acc


@triton.jit
def dropout(x: tl.tensor, scoring: Scoring, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Drops the same elements whatever the tiling. Philox keys each row, and a cheap hash spreads that over slots."""
    if scoring.dropout_p is not None:
        first, second, _, _ = tl.randint4x(tl.load(scoring.seed), row)
        bits = (key.to(tl.uint32) ^ first.to(tl.uint32)) * 0x9E3779B1
        bits = (bits ^ (bits >> 16) ^ second.to(tl.uint32)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        keep = bits >> 8 >= tl.cast(scoring.dropout_p * 2**24, tl.uint32)
        x = tl.where(keep, x * (1 / (1 - scoring.dropout_p)), 0.0)
    return x


@triton.jit
def no_keys(ROWS: tl.constexpr, V_DIM: tl.constexpr) -> Running:
    row_max = tl.full([ROWS], NO_MAX, tl.float32)
    return Running(row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, padded(V_DIM)], tl.float32))


@triton.jit
def _sum_in_pairs(p: tl.tensor) -> tl.tensor:
    """Each row's sum, in one order for any layout. A tensor-core tile has bits 1 and 2 of a column in other threads."""
    ROWS: tl.constexpr = p.shape[0]
    p = tl.sum(p.reshape(ROWS, p.shape[1] // 2, 2), 2)
    for _level in tl.static_range(6):
        if p.shape[1] > 1:
            p = tl.sum(p.reshape(ROWS, 2, p.shape[1] // 2), 1)
    return p.reshape(ROWS)


@triton.jit
def accumulate(
    state: Running,
    x: tl.tensor,
    v: tl.tensor,
    scoring: Scoring,
    rows: Rows,
    keys: tl.tensor,
    PRECISION: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> Running:
    """Adds a tile of keys, given its masked scores."""
    scale = scoring.scale * LOG2E
    row_max = tl.maximum(state.row_max, tl.max(x, 1) * scale)
    decay = tl.exp2(state.row_max - row_max)
    p = tl.exp2(rounded_product(x, scale) - row_max[:, None])
    row_sum = state.row_sum * decay + (_sum_in_pairs(p) if INVARIANT else tl.sum(p, 1))
    p = dropout(p, scoring, rows.index[:, None], keys[None, :])
    return Running(row_max, row_sum, add_product(state.acc * decay[:, None], p, v, PRECISION))
