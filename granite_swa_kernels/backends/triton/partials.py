"""The partial results of a tile that blocks share, and the kernel that merges them and adds the sink."""

import triton
import triton.language as tl

from ..common import dependent, pieces
from ..common.arguments import View
from ..common.pieces import EXTRA, Piece
from ..common.softmax import NO_MAX, finish, load_sinks
from .invariant import finished, merged
from .tiles import (
    Running,
    load,
    no_keys,
    padded,
    place,
    store,
)


@triton.jit
def split_rows(slot: tl.tensor, heads: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Where the results of fixed splits are listed, a slot holds one row for each key head: see `splits.py`."""
    return slot * heads + kv_head


@triton.jit
def store_partial(
    partials: tl.tensor, row: tl.tensor, valid: tl.tensor, state: Running, v_scale: tl.tensor, V_DIM: tl.constexpr
) -> None:
    row *= V_DIM + EXTRA
    store(place(partials, row, valid, V_DIM), state.acc * v_scale)
    tl.store(partials + row + V_DIM, state.row_max, valid)
    tl.store(partials + row + V_DIM + 1, state.row_sum, valid)


@triton.jit
def _side_by_side(
    partials: tl.tensor, first: tl.tensor, stride: tl.tensor, parts: tl.tensor, V_DIM: tl.constexpr, PARTS: tl.constexpr
) -> Running:
    """Merges `PARTS` rows at a time. The rows of the result's `acc` are still to be summed."""
    row_max, row_sum = tl.full([], NO_MAX, tl.float32), tl.zeros([], tl.float32)
    acc = tl.zeros([PARTS, padded(V_DIM)], tl.float32)
    for done in range(0, parts, PARTS):
        part = done + tl.arange(0, PARTS)
        row, valid = (part.to(tl.int64) * stride + first) * (V_DIM + EXTRA), part < parts
        maxima = tl.load(partials + row + V_DIM, valid, NO_MAX)
        new_max = tl.maximum(row_max, tl.max(maxima))
        decay, weight = tl.exp2(row_max - new_max), tl.exp2(maxima - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weight * tl.load(partials + row + V_DIM + 1, valid, 0.0))
        acc = acc * decay + weight[:, None] * load(place(partials, row, valid, V_DIM))
    return Running(row_max, row_sum, acc)


@triton.jit
def _in_order(
    partials: tl.tensor, first: tl.tensor, stride: tl.tensor, parts: tl.tensor, V_DIM: tl.constexpr, PARTS: tl.constexpr
) -> Running:
    """Merges one row after another, as the forward kernel does its splits. It loads `PARTS` of them at a time."""
    total = no_keys(1, V_DIM)
    for done in range(0, parts, PARTS):
        x: tl.tuple = ()  # flat, since Triton 3.6 drops the names of a tuple in a tuple
        for i in tl.static_range(PARTS):
            part = done + i + tl.arange(0, 1)
            row, valid = (part.to(tl.int64) * stride + first) * (V_DIM + EXTRA), part < parts
            x += (tl.load(partials + row + V_DIM, valid, NO_MAX), tl.load(partials + row + V_DIM + 1, valid, 0.0))
            x += (load(place(partials, row, valid, V_DIM)),)
        for i in tl.static_range(0, 3 * PARTS, 3):
            total = merged(total, Running(x[i], x[i + 1], x[i + 2]), None)
    return total


@triton.jit
def _merge(
    results: tl.tuple,
    index: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    V_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:
    """Gives element `index` of the LSE and its row of `out`, from the partial rows `first + n * stride`."""
    partials, out, lse, sinks, heads, q_len = results[0], results[1], results[2], results[3], results[4], results[5]
    if INVARIANT:
        total = _in_order(partials, first, stride, parts, V_DIM, PARTS)
    else:
        total = _side_by_side(partials, first, stride, parts, V_DIM, PARTS)
    batch_head, column = index // q_len, tl.arange(0, padded(V_DIM))
    sink = load_sinks(sinks, batch_head % heads)
    if INVARIANT:
        result, row_lse = finished(total, sink)
        at = out.data + batch_head // heads * out.batch + index % q_len * out.token + batch_head % heads * out.head
        tl.store(at + column[None, :], result, column[None, :] < V_DIM)
        tl.store(lse + index + tl.arange(0, 1), row_lse)
    else:
        factor, row_lse = finish(total.row_max, total.row_sum, sink)
        at = out.data + batch_head // heads * out.batch + index % q_len * out.token + batch_head % heads * out.head
        tl.store(at + column, tl.sum(total.acc, 0) * factor, column < V_DIM)
        tl.store(lse + index, row_lse)


@triton.jit
def _merge_tile(
    results: tl.tuple,
    piece: Piece,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PACKED: tl.constexpr,
    PARTS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """This block's rows of the tile, if `piece` is the last of several."""
    q_len, kv_head = results[5], tl.program_id(0) % heads
    batch, q_begin, _q_end, _end = piece.request
    count = tl.where(piece.parts > 0, pieces.row_count(piece.request, piece.tile, GROUP, ROWS), 0)
    batch_head = ((0 if PACKED else batch) * heads + kv_head).to(tl.int64) * GROUP
    for own in range(tl.program_id(1), count, tl.num_programs(1)):
        row = piece.tile * ROWS + own
        if SPLIT is None:
            first = ((piece.slot - piece.parts + 1) * heads + kv_head) * ROWS + own
        else:
            first = split_rows(piece.slot + own, heads, kv_head)
        index = (batch_head + row % GROUP) * q_len + q_begin + row // GROUP
        stride = heads * (ROWS if SPLIT is None else count)
        _merge(results, index, first, stride, piece.parts, V_DIM, PARTS, SPLIT is not None)


@triton.jit(do_not_specialize=["splits", "heads", "q_len"])
def combine(
    partials: tl.tensor,
    out: View,
    lse: tl.tensor,
    sinks: tl.tensor,
    listed: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    V_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PACKED: tl.constexpr,
    PARTS: tl.constexpr,  # at a time
    EARLY: tl.constexpr,
    SPLIT: tl.constexpr = None,  # see `invariant.py`
    WAVES: tl.constexpr = 1,  # the workers that a block merges for
) -> None:
    """A block for each element of the LSE or, with a list, for some rows of a tile that a worker's first piece ends."""
    dependent.wait(EARLY)
    results = partials, out, lse, sinks, heads * GROUP, q_len
    if listed is None:
        index = tl.program_id(0).to(tl.int64)
        _merge(results, index, index, tl.num_programs(0), splits, V_DIM, PARTS, SPLIT is not None)
    else:
        for wave in range(WAVES):
            worker = (wave * tl.num_programs(0) + tl.program_id(0)) // heads
            if SPLIT is None or pieces.read(listed, worker).parts > 0:  # with fixed splits, most have none
                _merge_tile(results, pieces.read(listed, worker), heads, V_DIM, GROUP, ROWS, PACKED, PARTS, SPLIT)
