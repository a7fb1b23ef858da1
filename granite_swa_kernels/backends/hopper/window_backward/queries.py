"""The dQ consumers. Rows are whole, so delta needs no `out`, and dQ no second block."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common.softmax import HIDDEN, HUGE, NO_MAX, at_most_one
from ...common.visibility import bounds
from .. import masks, pipelines, registers, tiles, triangles
from ..compat import SHARES_OPERANDS, barrier
from ..pipelines import K, Pipeline, V, buffer, buffers
from ..tiles import Call
from ..triangles import WIDTH
from . import dq
from .shared import (
    DLSE,
    DOUT,
    EDGE,
    LSE,
    STATS_AT,
    STRIPS,
    SUBTILE,
    TILES,
    TOKENS,
    Gradient,
    Q,
    Shared,
    Step,
    first_key,
    has_q_tile,
    head_and_query,
    in_first_subtile,
    read_q_tile,
    sequence_of,
    slide_window,
    step_count,
)

OLDER_STRIPS = gl.constexpr(STRIPS.value - 2)  # the strips that need only the first four tiles


@gluon.jit
def _zero_foreign_rows(shared: Shared, step: Step, GROUP: gl.constexpr) -> None:
    """The rows after a packed sequence's end are its neighbour's, and may hold NaN. So may rows in no sequence."""
    q_tile = read_q_tile(shared, step.q_index)
    count = registers.uniform(gl.where(q_tile.keys_begin < q_tile.keys_end, q_tile.end - q_tile.begin, 0))
    if count < TOKENS:
        DIM: gl.constexpr = shared.rows.buffers[Q].shape[2]
        own = (head_and_query(step, tiles.rows_of(64), GROUP)[1] < count)[:, None]
        for i in gl.static_range(LSE):  # q and dO
            for first in gl.static_range(0, DIM, 64):
                tile = buffer(shared.rows, step.n, i).slice(first, 64, 1)
                tile.store(gl.where(own, tile.load(tiles.accumulator(64)), 0.0))
        hopper.fence_async_shared()
        barrier()


@gluon.jit
def _multiply(
    shared: Shared, step: Step, ROW: gl.constexpr, KEY: gl.constexpr, FROM_REGISTERS: gl.constexpr
) -> gl.tuple:
    """q times K, or dO times V: eight strips `[ROWS, SUBTILE]`, and the last tile, whose matmul is still in flight.

    Matmuls get about 96 of the warpgroup's 128 registers. Beside 128 columns of q, that leaves room for four tiles. So
    the last starts after those, and reads q from shared memory.
    """
    a = buffer(shared.rows, step.n, ROW)
    LAST_TILE_APART: gl.constexpr = FROM_REGISTERS and a.shape[1] > 64
    operand = a.load(tiles.operand(TOKENS)) if FROM_REGISTERS else a
    x: gl.tuple = ()
    for i in gl.static_range(TILES):
        if not FROM_REGISTERS:  # or the addresses of all its slices are held for the next tile
            operand = buffer(shared.rows, registers.afresh(step.n), ROW)
        if LAST_TILE_APART and i == TILES - 1:
            x, operand = hopper.warpgroup_mma_wait(0, deps=x), a
        x += (tiles.start_scores(operand, buffer(shared.kv, step.oldest + i, KEY)),)
    ready = x[: TILES - 1] if LAST_TILE_APART else hopper.warpgroup_mma_wait(1, deps=x[: TILES - 1])
    return tiles.split(ready, 2), x[TILES - 1]


@gluon.jit
def _last_strips(oldest: gl.tensor, pending: gl.tensor, step: Step, GROUP: gl.constexpr) -> gl.tuple:
    """The last of `MIDDLE`, and `EDGE`. That is selected now, or both of its sources would stay in registers."""
    last, newest = tiles.split((hopper.warpgroup_mma_wait(0, deps=[pending]),), 2)
    return last, registers.here(gl.where(in_first_subtile(step, GROUP), oldest, newest))


@gluon.jit
def _cut_triangle(x: gl.tensor, STRIP: gl.constexpr, step: Step, GROUP: gl.constexpr) -> gl.tensor:
    """Away from a sequence's ends, a window of 128 only hides a triangle of a subtile's oldest and newest strips."""
    first_subtile = in_first_subtile(step, GROUP)
    up_to_diagonal = triangles.up_to_diagonal(tiles.rows_of(SUBTILE), SUBTILE)
    if STRIP == 0:
        x = gl.where(up_to_diagonal & ~first_subtile, HIDDEN, x)
    elif STRIP == STRIPS - 2:
        x = gl.where(~up_to_diagonal & first_subtile, HIDDEN, x)
    elif STRIP == STRIPS - 1:
        x = gl.where(up_to_diagonal == first_subtile, HIDDEN, x)
    return x


@gluon.jit
def _mask(p: gl.tuple, shared: Shared, call: Call, step: Step, GROUP: gl.constexpr) -> gl.tuple:
    """Zeroes the hidden weights of `MIDDLE` and `EDGE`, which are in 16 bits."""
    q_tile, first_subtile = read_q_tile(shared, step.q_index), in_first_subtile(step, GROUP)
    sequence, oldest, middle, edge = sequence_of(q_tile), first_key(q_tile), p[0], p[1]
    start, stop = bounds(sequence.keys, q_tile.begin + head_and_query(step, tiles.rows_of(SUBTILE), GROUP)[1])
    start, stop = start - oldest, stop - oldest
    middle = masks.keep_pairs(middle, tiles.by_row(start, middle) - SUBTILE, tiles.by_row(stop, middle) - SUBTILE)
    first = gl.where(first_subtile, 0, SUBTILE + WIDTH)
    edge = masks.keep_pairs(edge, start[:, None] - first, stop[:, None] - first)
    if call.batching.key_mask is not None and sequence.holes:
        middle = gl.where(masks.shown(call, sequence, oldest + SUBTILE, WIDTH), middle, 0.0)
        of_newest = masks.shown(call, sequence, oldest + SUBTILE + WIDTH, SUBTILE)
        edge = gl.where(gl.where(first_subtile, masks.shown(call, sequence, oldest, SUBTILE), of_newest), edge, 0.0)
    return middle, edge


@gluon.jit
def _write(weights: Pipeline, step: Step, x: gl.tuple) -> None:
    for i in gl.static_range(2):
        buffer(weights, step.n, i).store(x[i])


@gluon.jit
def _publish(full: gl.shared_memory_descriptor) -> None:
    hopper.fence_async_shared()
    pipelines.arrive(full)


@gluon.jit
def _read_p(shared: Shared, step: Step) -> gl.tuple:
    """P's strips in float32. There are no registers to keep them in beside dP. Only those that are used get loaded."""
    middle, edge = buffers(shared.p, step.n)
    strips = tiles.split((middle.load(tiles.accumulator(WIDTH)),), STRIPS - 1)
    strips += (edge.load(tiles.accumulator(SUBTILE)),)
    return [tiles.widen(strip) for strip in strips]


@gluon.jit
def _by_row(shared: Shared, step: Step, WHICH: gl.constexpr) -> gl.tensor:
    return buffer(shared.rows, step.n, WHICH).load(tiles.rows_of(SUBTILE).type.layout)


@gluon.jit
def _any_huge(shared: Shared, step: Step) -> gl.tensor:
    """Of the step's LSEs. Each warp reads them all, so the warps agree without an exchange."""
    lse = buffer(shared.rows, step.n, LSE).load(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))
    sizes = gl.max(gl.abs(lse).reshape([32, 2]), 1).to(gl.int32, bitcast=True)  # integers reduce in one instruction
    return gl.max(sizes, 0) >= gl.to_tensor(HUGE).to(gl.int32, bitcast=True)


@gluon.jit
def _compute_p(
    shared: Shared, call: Call, step: Step, GROUP: gl.constexpr, FROM_REGISTERS: gl.constexpr, OVERLAP: gl.constexpr
) -> None:
    x, pending = _multiply(shared, step, Q, K, FROM_REGISTERS)
    scale, lse = tiles.base2_scale(call), _by_row(shared, step, LSE)[:, None]
    p: gl.tuple = ()
    for i in gl.static_range(STRIPS):
        if i == (OLDER_STRIPS if OVERLAP else 0):
            x += _last_strips(x[0], pending, step, GROUP)
        p += (gl.exp2(_cut_triangle(x[i + 1], i, step, GROUP) * scale - lse).to(shared.p.buffers[EDGE].dtype),)
    p = tiles.join(p[: STRIPS - 1]), p[STRIPS - 1]  # [ROWS, WIDTH] and [ROWS, SUBTILE]
    full = pipelines.acquire(shared.p, step.n)
    _write(shared.p, step, p)
    huge = _any_huge(shared, step)
    masked = registers.uniform(read_q_tile(shared, step.q_index).masked) != 0
    if masked | huge:  # P is written again: joining the paths would move it between registers
        _write(shared.p, step, _mask(p, shared, call, step, GROUP))
        if huge:
            for i in gl.static_range(2):
                tile = buffer(shared.p, step.n, i)
                weights = tile.load(p[i].type.layout)
                known = tiles.by_row(_by_row(shared, step, LSE), weights) > NO_MAX  # a NaN LSE must still show
                tile.store(gl.where(known, at_most_one(weights).to(tile.dtype), weights))
    _publish(full)


@gluon.jit
def _compute_ds(
    stats: gl.tensor,
    scale: gl.tensor,
    shared: Shared,
    step: Step,
    GROUP: gl.constexpr,
    FROM_REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> gl.tuple:
    """Returns its strips, times `scale` if that is given."""
    x, pending = _multiply(shared, step, DOUT, V, FROM_REGISTERS)
    if not OVERLAP:
        x += _last_strips(x[0], pending, step, GROUP)
    p = _read_p(shared, step)
    products = p[0] * x[1]  # [ROWS, SUBTILE]: summed within each thread first, so that the threads exchange once
    for i in gl.static_range(1, STRIPS):
        if OVERLAP and i == OLDER_STRIPS:
            products = registers.here(products)  # or LLVM puts the sums so far off until after the wait
            pipelines.hold(shared.rows, step.n)
            x += _last_strips(x[0], pending, step, GROUP)
            p = _read_p(shared, step)
        products += p[i] * x[i + 1]
    dp, delta = x[1:], gl.sum(products, 1)
    if len(shared.rows.buffers) > DLSE:
        delta -= _by_row(shared, step, DLSE)
    at = _by_row(shared, step, STATS_AT)  # for the sinks' gradient
    gl.store(stats + at, _by_row(shared, step, LSE), at >= 0)
    gl.store(stats + at + 1, delta, at >= 0)

    full = pipelines.acquire(shared.ds, step.n)
    p = _read_p(shared, step)[:OLDER_STRIPS] + p[OLDER_STRIPS:]
    if scale is not None:
        dp, delta = [strip * scale for strip in dp], delta * scale
    ds: gl.tuple = ()
    for i in gl.static_range(STRIPS):
        ds += ((p[i] * (dp[i] - delta[:, None])).to(shared.ds.buffers[EDGE].dtype),)
    _write(shared.ds, step, (tiles.join(ds[: STRIPS - 1]), ds[STRIPS - 1]))
    _publish(full)
    return ds


@gluon.jit
def dq_consumer(
    gradient: Gradient,
    stats: gl.tensor,
    shared: Shared,
    call: Call,
    GROUP: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
    SPREAD: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    """If there are two of these warpgroups, they take the steps in turn."""
    STEPS: gl.constexpr = step_count(GROUP)
    DQ_CONSUMERS: gl.constexpr = shared.p.full.shape[0]
    FROM_REGISTERS: gl.constexpr = IN_REGISTERS and SHARES_OPERANDS
    q_index, kv_loaded = 0, 0
    while tl.condition(has_q_tile(shared, q_index), disable_licm=True):
        kv_loaded = slide_window(shared, q_index, kv_loaded)
        first = q_index * STEPS + ((q_index * STEPS + WHICH) & (DQ_CONSUMERS - 1))
        for n in tl.range(first, (q_index + 1) * STEPS, DQ_CONSUMERS, disable_licm=True):
            step = Step(registers.uniform(n), registers.uniform(q_index), registers.uniform(kv_loaded - TILES))
            pipelines.wait(shared.rows, step.n)
            if call.batching.cu_q is not None:
                _zero_foreign_rows(shared, step, GROUP)
            _compute_p(shared, call, step, GROUP, FROM_REGISTERS, OVERLAP)
            scale = call.scale if gradient.scale is None else None
            if not SPREAD:  # or addresses are held until dQ; those of the keys fit, unless q has its own for each tile
                step = Step(
                    registers.afresh(step.n),
                    step.q_index,
                    step.oldest if FROM_REGISTERS else registers.afresh(step.oldest),
                )
            ds = _compute_ds(stats, scale, shared, step, GROUP, FROM_REGISTERS, OVERLAP)
            if not SPREAD and registers.uniform(read_q_tile(shared, step.q_index).owned) != 0:
                dq.from_registers(gradient, ds, shared, step, GROUP)
        pipelines.release(shared.q_tiles, q_index)
        q_index += 1
    registers.leave()
