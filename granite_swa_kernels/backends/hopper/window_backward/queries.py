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
    END,
    LSE,
    RUNS,
    STATS_AT,
    SUBTILE,
    TILES,
    TOKENS,
    Gradient,
    Q,
    Shared,
    Step,
    first_key,
    in_first_subtile,
    place,
    reaches,
    read,
    sequence_of,
    steps,
)

EARLY = gl.constexpr(RUNS.value - 2)  # the runs that need only the first four tiles


@gluon.jit
def _zero_foreign_rows(shared: Shared, step: Step, GROUP: gl.constexpr) -> None:
    """The rows after a packed sequence's end are its neighbour's, and may hold NaN. So may rows in no sequence."""
    q_tile = read(shared, step.done)
    count = registers.uniform(gl.where(q_tile.keys_begin < q_tile.keys_end, q_tile.end - q_tile.begin, 0))
    if count < TOKENS:
        DIM: gl.constexpr = shared.rows.buffers[Q].shape[2]
        own = (place(step, tiles.rows_of(64), GROUP)[1] < count)[:, None]
        for i in gl.static_range(LSE):  # q and dO
            for first in gl.static_range(0, DIM, 64):
                tile = buffer(shared.rows, step.n, i).slice(first, 64, 1)
                tile.store(gl.where(own, tile.load(tiles.accumulator(64)), 0.0))
        hopper.fence_async_shared()
        barrier()


@gluon.jit
def _multiply(shared: Shared, step: Step, ROW: gl.constexpr, KEY: gl.constexpr, LOADED: gl.constexpr) -> gl.tuple:
    """q times K, or dO times V: eight runs `[ROWS, SUBTILE]`, and the last tile, whose matmul is still in flight.

    Matmuls get about 96 of the warpgroup's 128 registers. Beside 128 columns of q, that leaves room for four tiles. So
    the last starts after those, and reads q from shared memory.
    """
    a = buffer(shared.rows, step.n, ROW)
    LATE: gl.constexpr = LOADED and a.shape[1] > 64
    operand = a.load(tiles.operand(TOKENS)) if LOADED else a
    x: gl.tuple = ()
    for i in gl.static_range(TILES):
        if not LOADED:  # or the addresses of all its slices are held for the next tile
            operand = buffer(shared.rows, registers.afresh(step.n), ROW)
        if LATE and i == TILES - 1:
            x, operand = hopper.warpgroup_mma_wait(0, deps=x), a
        x += (tiles.start_scores(operand, buffer(shared.kv, step.oldest + i, KEY)),)
    ready = x[: TILES - 1] if LATE else hopper.warpgroup_mma_wait(1, deps=x[: TILES - 1])
    return tiles.split(ready, 2), x[TILES - 1]


@gluon.jit
def _last_runs(oldest: gl.tensor, pending: gl.tensor, step: Step, GROUP: gl.constexpr) -> gl.tuple:
    """The last of `MIDDLE`, and `END`. That is selected now, or both of its sources would stay in registers."""
    last, newest = tiles.split((hopper.warpgroup_mma_wait(0, deps=[pending]),), 2)
    return last, registers.here(gl.where(in_first_subtile(step, GROUP), oldest, newest))


@gluon.jit
def _cut_triangle(x: gl.tensor, RUN: gl.constexpr, step: Step, GROUP: gl.constexpr) -> gl.tensor:
    """Away from a sequence's ends, a window of 128 only hides a triangle of a subtile's oldest and newest runs."""
    first_subtile = in_first_subtile(step, GROUP)
    early = triangles.up_to_diagonal(tiles.rows_of(SUBTILE), SUBTILE)
    if RUN == 0:
        x = gl.where(early & ~first_subtile, HIDDEN, x)
    elif RUN == RUNS - 2:
        x = gl.where(~early & first_subtile, HIDDEN, x)
    elif RUN == RUNS - 1:
        x = gl.where(early == first_subtile, HIDDEN, x)
    return x


@gluon.jit
def _mask(p: gl.tuple, shared: Shared, call: Call, step: Step, GROUP: gl.constexpr) -> gl.tuple:
    """Zeroes the hidden weights of `MIDDLE` and `END`, which are in 16 bits."""
    q_tile, first_subtile = read(shared, step.done), in_first_subtile(step, GROUP)
    sequence, oldest, middle, end = sequence_of(q_tile), first_key(q_tile), p[0], p[1]
    start, stop = bounds(sequence.keys, q_tile.begin + place(step, tiles.rows_of(SUBTILE), GROUP)[1])
    start, stop = start - oldest, stop - oldest
    middle = masks.keep_pairs(middle, tiles.by_row(start, middle) - SUBTILE, tiles.by_row(stop, middle) - SUBTILE)
    first = gl.where(first_subtile, 0, SUBTILE + WIDTH)
    end = masks.keep_pairs(end, start[:, None] - first, stop[:, None] - first)
    if call.batching.key_mask is not None and sequence.holes:
        middle = gl.where(masks.shown(call, sequence, oldest + SUBTILE, WIDTH), middle, 0.0)
        of_newest = masks.shown(call, sequence, oldest + SUBTILE + WIDTH, SUBTILE)
        end = gl.where(gl.where(first_subtile, masks.shown(call, sequence, oldest, SUBTILE), of_newest), end, 0.0)
    return middle, end


@gluon.jit
def _write(weights: Pipeline, step: Step, x: gl.tuple) -> None:
    for i in gl.static_range(2):
        buffer(weights, step.n, i).store(x[i])


@gluon.jit
def _pass_on(full: gl.shared_memory_descriptor) -> None:
    hopper.fence_async_shared()
    pipelines.arrive(full)


@gluon.jit
def _read_p(shared: Shared, step: Step) -> gl.tuple:
    """P's `RUNS` in float32. There are no registers to keep them in beside dP. Only those that are used get loaded."""
    middle, end = buffers(shared.p, step.n)
    runs = tiles.split((middle.load(tiles.accumulator(WIDTH)),), RUNS - 1) + (end.load(tiles.accumulator(SUBTILE)),)
    return [tiles.widen(run) for run in runs]


@gluon.jit
def _by_row(shared: Shared, step: Step, WHICH: gl.constexpr) -> gl.tensor:
    return buffer(shared.rows, step.n, WHICH).load(tiles.rows_of(SUBTILE).type.layout)


@gluon.jit
def _any_huge(shared: Shared, step: Step) -> gl.tensor:
    """Of the step's LSEs. Each warp reads them all, so the warps agree without an exchange."""
    lse = buffer(shared.rows, step.n, LSE).load(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))
    return gl.max(((gl.abs(lse) >= HUGE) & (lse > NO_MAX)).to(gl.int32), 0) != 0


@gluon.jit
def _give_p(
    shared: Shared, call: Call, step: Step, GROUP: gl.constexpr, LOADED: gl.constexpr, OVERLAP: gl.constexpr
) -> None:
    x, pending = _multiply(shared, step, Q, K, LOADED)
    scale, lse = tiles.base2_scale(call), _by_row(shared, step, LSE)[:, None]
    p: gl.tuple = ()
    for i in gl.static_range(RUNS):
        if i == (EARLY if OVERLAP else 0):
            x += _last_runs(x[0], pending, step, GROUP)
        p += (gl.exp2(_cut_triangle(x[i + 1], i, step, GROUP) * scale - lse).to(shared.p.buffers[END].dtype),)
    p = tiles.join(p[: RUNS - 1]), p[RUNS - 1]  # [ROWS, WIDTH] and [ROWS, SUBTILE]
    full = pipelines.acquire(shared.p, step.n)
    _write(shared.p, step, p)
    huge = _any_huge(shared, step)
    if (registers.uniform(read(shared, step.done).masked) != 0) | huge:  # written again: joining the paths would move P
        _write(shared.p, step, _mask(p, shared, call, step, GROUP))
        if huge:
            for i in gl.static_range(2):
                tile = buffer(shared.p, step.n, i)
                tile.store(at_most_one(tile.load(p[i].type.layout)).to(tile.dtype))
    _pass_on(full)


@gluon.jit
def _give_ds(
    stats: gl.tensor,
    scale: gl.tensor,
    shared: Shared,
    step: Step,
    GROUP: gl.constexpr,
    LOADED: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> gl.tuple:
    """Returns its `RUNS`, times `scale` if that is given."""
    x, pending = _multiply(shared, step, DOUT, V, LOADED)
    if not OVERLAP:
        x += _last_runs(x[0], pending, step, GROUP)
    p = _read_p(shared, step)
    products = p[0] * x[1]  # [ROWS, SUBTILE]: summed within each thread first, so that the threads exchange once
    for i in gl.static_range(1, RUNS):
        if OVERLAP and i == EARLY:
            products = registers.here(products)  # or LLVM puts the sums so far off until after the wait
            pipelines.hold(shared.rows, step.n)
            x += _last_runs(x[0], pending, step, GROUP)
            p = _read_p(shared, step)
        products += p[i] * x[i + 1]
    dp, delta = x[1:], gl.sum(products, 1)
    if len(shared.rows.buffers) > DLSE:
        delta -= _by_row(shared, step, DLSE)
    at = _by_row(shared, step, STATS_AT)  # for the sinks' gradient
    gl.store(stats + at, _by_row(shared, step, LSE), at >= 0)
    gl.store(stats + at + 1, delta, at >= 0)

    full = pipelines.acquire(shared.ds, step.n)
    p = _read_p(shared, step)[:EARLY] + p[EARLY:]
    if scale is not None:
        dp, delta = [run * scale for run in dp], delta * scale
    ds: gl.tuple = ()
    for i in gl.static_range(RUNS):
        ds += ((p[i] * (dp[i] - delta[:, None])).to(shared.ds.buffers[END].dtype),)
    _write(shared.ds, step, (tiles.join(ds[: RUNS - 1]), ds[RUNS - 1]))
    _pass_on(full)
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
    STEPS: gl.constexpr = steps(GROUP)
    TURNS: gl.constexpr = shared.p.full.shape[0]
    LOADED: gl.constexpr = IN_REGISTERS and SHARES_OPERANDS
    done, loaded = 0, 0
    while tl.condition(reaches(shared, done), disable_licm=True):
        loaded = pipelines.slide(shared.kv, loaded, registers.uniform(read(shared, done).fresh), TILES)
        first = done * STEPS + ((done * STEPS + WHICH) & (TURNS - 1))
        for n in tl.range(first, (done + 1) * STEPS, TURNS, disable_licm=True):
            step = Step(registers.uniform(n), registers.uniform(done), registers.uniform(loaded - TILES))
            pipelines.wait(shared.rows, step.n)
            if call.batching.cu_q is not None:
                _zero_foreign_rows(shared, step, GROUP)
            _give_p(shared, call, step, GROUP, LOADED, OVERLAP)
            scale = call.scale if gradient.scale is None else None
            if not SPREAD:  # or addresses are held until dQ; those of the keys fit, unless q has its own for each tile
                step = Step(
                    registers.afresh(step.n), step.done, step.oldest if LOADED else registers.afresh(step.oldest)
                )
            ds = _give_ds(stats, scale, shared, step, GROUP, LOADED, OVERLAP)
            if not SPREAD and registers.uniform(read(shared, step.done).owned) != 0:
                dq.from_registers(gradient, ds, shared, step, GROUP)
        pipelines.release(shared.q_tiles, done)
        done += 1
    registers.leave()
