"""The dQ consumers. Rows are whole, so delta needs no `out`, and dQ no second block."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.softmax import HIDDEN, statistics
from .. import pipelines, registers, tiles, transfers, triangles
from ..compat import SHARES_OPERANDS, barrier, tma_store
from ..pipelines import K, Pipeline, V, buffer, slot
from ..tiles import ROWS, Call, Run
from ..transfers import Array
from ..triangles import WIDTH
from .shared import (
    DLSE,
    DOUT,
    END,
    LSE,
    SUBTILE,
    TILES,
    TOKENS,
    Q,
    QTile,
    Shared,
    box,
    first_key,
    middle_tile,
    place,
    reaches,
    read,
    sequence_of,
    steps,
)


@gluon.jit
def _place(n: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return place(registers.uniform(n), tiles.rows_of(TOKENS), GROUP)


@gluon.jit
def _q_tile(shared: Shared, n: gl.tensor, GROUP: gl.constexpr) -> QTile:
    return read(shared, registers.uniform(n).to(gl.uint32) // steps(GROUP))


@gluon.jit
def _oldest(shared: Shared, n: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    return registers.uniform(_q_tile(shared, n, GROUP).loaded) - TILES


@gluon.jit
def _zero_foreign_rows(shared: Shared, n: gl.tensor, GROUP: gl.constexpr) -> None:
    """The rows after a packed sequence's end are its neighbour's, and may hold NaN. So may rows in no sequence."""
    q_tile = _q_tile(shared, n, GROUP)
    count = registers.uniform(gl.where(q_tile.keys_begin < q_tile.keys_end, q_tile.end - q_tile.begin, 0))
    if count < TOKENS:
        DIM: gl.constexpr = shared.rows.buffers[Q].shape[2]
        own = (place(n, tiles.rows_of(64), GROUP)[1] < count)[:, None]
        for i in gl.static_range(LSE):  # q and dO
            for first in gl.static_range(0, DIM, 64):
                tile = buffer(shared.rows, n, i).slice(first, 64, 1)
                tile.store(gl.where(own, tile.load(tiles.accumulator(64)), 0.0))
        hopper.fence_async_shared()
        barrier()


@gluon.jit
def _products(
    a: gl.shared_memory_descriptor,
    ring: gl.shared_memory_descriptor,
    n: gl.tensor,
    oldest: gl.tensor,
    IN_REGISTERS: gl.constexpr,
) -> gl.tuple:
    """`a` times each of the five tiles. `IN_REGISTERS`, it is read once for all five, 64 columns at a time."""
    DIM: gl.constexpr = a.shape[2]
    LOADED: gl.constexpr = IN_REGISTERS and SHARES_OPERANDS
    COLUMNS: gl.constexpr = 64 if LOADED else DIM
    x = (tiles.zeros(TOKENS),) * TILES
    for first in gl.static_range(0, DIM, COLUMNS):
        if LOADED:
            part = slot(a, n).slice(first, COLUMNS, 1).load(tiles.operand(TOKENS))
        started: gl.tuple = ()
        for i in gl.static_range(TILES):
            if not LOADED:
                n = registers.afresh(n)
                part = slot(a, n)
            b = slot(ring, oldest + i).slice(first, COLUMNS, 1).permute((1, 0))
            started += (hopper.warpgroup_mma(part, b, x[i], use_acc=first > 0, is_async=True),)
        x = hopper.warpgroup_mma_wait(0, deps=started)
    return x


@gluon.jit
def _masked(
    weights: gl.shared_memory_descriptor, call: Call, q_tile: QTile, first: gl.tensor, n: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """These weights, masked as those of the keys from `first`."""
    KEYS: gl.constexpr = weights.shape[1]
    query = place(n, tiles.rows_of(KEYS), GROUP)[1]
    x = tiles.widen(weights.load(tiles.accumulator(KEYS)))
    x = tiles.apply_mask(x, call, sequence_of(q_tile), q_tile.begin, first_key(q_tile) + first, query, TOKENS)
    return gl.where(x == HIDDEN, 0.0, x)


@gluon.jit
def _mask(shared: Shared, call: Call, n: gl.tensor, GROUP: gl.constexpr) -> None:
    """Masks P in shared memory, a tile at a time. Beside all the scores there would be no registers for it."""
    q_tile, end = _q_tile(shared, n, GROUP), buffer(shared.p, n, END)
    for i in range(TILES - 1):
        tile = middle_tile(shared.p, n, i, GROUP)
        tile.store(_masked(tile, call, q_tile, SUBTILE + i * TOKENS, n, GROUP).to(tile.dtype))
    oldest, newest = _masked(end, call, q_tile, 0, n, GROUP), _masked(end, call, q_tile, SUBTILE + WIDTH, n, GROUP)
    end.store(gl.where(_in_first_subtile(n, GROUP), oldest, newest).to(end.dtype))


@gluon.jit
def _in_first_subtile(n: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    return (place(registers.uniform(n), tiles.rows_of(SUBTILE), GROUP)[1] < SUBTILE)[:, None]


@gluon.jit
def _seen(x: gl.tuple, n: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """The five tiles as `new_weights` holds them: the four of `MIDDLE`, and `END`."""
    parts = tiles.split(x, 2)
    seen: gl.tuple = ()
    for i in gl.static_range(1, 9, 2):
        seen += (tiles.join(parts[i : i + 2]),)
    # Selected now, or both of its sources would stay in registers.
    return seen + (registers.here(gl.where(_in_first_subtile(n, GROUP), parts[0], parts[9])),)


@gluon.jit
def _buffer(weights: Pipeline, n: gl.tensor, TILE: gl.constexpr, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return buffer(weights, n, END) if TILE == 4 else middle_tile(weights, n, TILE, GROUP)


@gluon.jit
def _write(weights: Pipeline, n: gl.tensor, x: gl.tuple, GROUP: gl.constexpr) -> None:
    for i in gl.static_range(TILES):
        _buffer(weights, n, i, GROUP).store(x[i].to(weights.buffers[END].dtype))


@gluon.jit
def _pass_on(weights: Pipeline, n: gl.tensor) -> None:
    hopper.fence_async_shared()
    pipelines.arrive(slot(weights.full, n))


@gluon.jit
def _read_p(shared: Shared, n: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """P comes back from shared memory: there are no registers to keep it in while dP is multiplied."""
    p: gl.tuple = ()
    for i in gl.static_range(TILES):
        tile = _buffer(shared.p, n, i, GROUP)
        p += (tile.load(tiles.accumulator(tile.shape[1])),)
    return p


@gluon.jit
def _times(p: gl.tuple, x: gl.tuple, zero: gl.tensor = 0) -> gl.tuple:
    products: gl.tuple = ()
    for i in gl.static_range(TILES):
        products += (tiles.widen(p[i], zero) * x[i],)
    return products


@gluon.jit
def _row_sums(x: gl.tuple) -> gl.tensor:
    """Within each thread first, so that the threads exchange their sums once."""
    total, parts = x[4], tiles.split(x[:4], 2)
    for i in gl.static_range(8):
        total += parts[i]
    return gl.convert_layout(gl.sum(total, 1), tiles.rows_of(TOKENS).type.layout, True)


@gluon.jit
def _store_statistics(
    stats: gl.tensor, lse: gl.tensor, delta: gl.tensor, q_tile: QTile, call: Call, n: gl.tensor, GROUP: gl.constexpr
) -> None:
    """For the sinks' gradient."""
    member, query = _place(n, GROUP)
    token = q_tile.begin + query
    batch_head = tiles.batch_head(call, Run(q_tile.batch, q_tile.kv_head * GROUP + member, token), GROUP)
    pairs = statistics(stats, batch_head, token, call.sizes.q_len + registers.zero_from(n))
    valid = (token < q_tile.end) & (member < GROUP)
    gl.store(pairs, lse, valid)
    gl.store(pairs + 1, delta, valid)


@gluon.jit
def _stage_dq(
    staging: gl.shared_memory_descriptor,
    ds: gl.tuple,
    first_subtile: gl.tensor,
    k: gl.shared_memory_descriptor,
    oldest: gl.tensor,
    scale: gl.tensor,
) -> None:
    """dS times K, 64 columns at a time."""
    DIM: gl.constexpr = staging.shape[1]
    # Selected now, and not between the matmuls.
    ends = registers.here(gl.where(first_subtile, ds[4], 0.0)), registers.here(gl.where(first_subtile, 0.0, ds[4]))
    ds = ends[:1] + tiles.split(ds[:4], 2) + ends[1:]
    tma.store_wait(0)
    barrier()
    for first in gl.static_range(0, DIM, 64):
        acc = tiles.zeros(64)
        for i in gl.static_range(TILES):
            b = slot(k, oldest + i).slice(first, 64, 1)
            a = tiles.as_operand(tiles.join(ds[2 * i : 2 * i + 2]), b)
            acc = hopper.warpgroup_mma(a, b, acc, use_acc=i > 0, is_async=True)
            if not SHARES_OPERANDS and first + 64 < DIM and i == 2:  # frees the copies of dS so far
                acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        staging.slice(first, 64, 1).store((acc * scale).to(staging.dtype))
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _store_dq(
    dq: Array, staging: gl.shared_memory_descriptor, q_tile: QTile, n: gl.tensor, GROUP: gl.constexpr
) -> None:
    DIM: gl.constexpr = staging.shape[1]
    if gl.minimum(q_tile.begin + TOKENS, dq.descriptor.shape[3]) <= q_tile.end:
        for row in gl.static_range(0, ROWS, 2 * SUBTILE):
            member, query = place(n, row, GROUP)
            for column in gl.static_range(0, DIM, 64):
                at = [q_tile.batch, q_tile.kv_head, member, q_tile.begin + query, column]
                tma_store(dq.descriptor, at, box(staging, row, column))
    else:
        for row in gl.static_range(0, ROWS, SUBTILE):
            member, query = place(n, row, GROUP)
            run = Run(q_tile.batch, q_tile.kv_head * GROUP + member, q_tile.begin + query)
            transfers.store_rows(
                dq.view, staging.slice(row, SUBTILE, 0), run, 0, gl.where(member < GROUP, q_tile.end, 0)
            )


@gluon.jit
def _step(
    dq: Array,
    stats: gl.tensor,
    shared: Shared,
    call: Call,
    n: gl.tensor,
    GROUP: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
) -> gl.tensor:
    """Returns `n`, so that the caller keeps no copy."""
    pipelines.wait(shared.rows, n)
    if call.batching.cu_q is not None:
        _zero_foreign_rows(shared, n, GROUP)
    x = _products(shared.rows.buffers[Q], shared.kv.buffers[K], n, _oldest(shared, n, GROUP), IN_REGISTERS)
    n = registers.afresh(n)
    newest = triangles.in_newest(_place(n, GROUP)[1], TOKENS)
    x = _seen((gl.where(newest, HIDDEN, x[0]), x[1], x[2], x[3], gl.where(newest, x[4], HIDDEN)), n, GROUP)
    scale, lse = tiles.base2_scale(call), buffer(shared.rows, n, LSE).load(tiles.rows_of(TOKENS).type.layout)
    p = [gl.exp2(part * scale - tiles.by_row(lse, part)) for part in x]
    pipelines.acquire(shared.p, n)
    _write(shared.p, n, p, GROUP)
    if registers.uniform(_q_tile(shared, n, GROUP).masked) != 0:
        _mask(shared, call, registers.afresh(n), GROUP)
    _pass_on(shared.p, n)

    dp = _products(shared.rows.buffers[DOUT], shared.kv.buffers[V], n, _oldest(shared, n, GROUP), IN_REGISTERS)
    n = registers.afresh(n)
    dp = _seen(dp, n, GROUP)
    p = _read_p(shared, n, GROUP)
    delta = _row_sums(_times(p, dp))
    if len(shared.rows.buffers) > DLSE:
        delta -= buffer(shared.rows, n, DLSE).load(delta.type.layout)
    lse = buffer(shared.rows, n, LSE).load(delta.type.layout)
    pipelines.acquire(shared.ds, n)
    n = registers.afresh(n)
    if shared.rows.buffers[Q].shape[2] > 64:  # with two dK/dV consumers, too few registers are left to hold P until now
        p, zero = _read_p(shared, n, GROUP), 0
    else:
        zero = registers.zero_from(n)
    ds = _times(p, [part - tiles.by_row(delta, part) for part in dp], zero)
    _write(shared.ds, n, ds, GROUP)
    _pass_on(shared.ds, n)

    if registers.uniform(_q_tile(shared, n, GROUP).owned) != 0:
        _store_statistics(stats, lse, delta, _q_tile(shared, n, GROUP), call, n, GROUP)
        staging = slot(shared.staging, n)
        _stage_dq(staging, ds, _in_first_subtile(n, GROUP), shared.kv.buffers[K], _oldest(shared, n, GROUP), call.scale)
        n = registers.afresh(n)
        _store_dq(dq, staging, _q_tile(shared, n, GROUP), n, GROUP)
    return n


@gluon.jit
def dq_consumer(
    dq: Array,
    stats: gl.tensor,
    shared: Shared,
    call: Call,
    GROUP: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    """If there are two of these warpgroups, they take the steps in turn."""
    STEPS: gl.constexpr = steps(GROUP)
    TURNS: gl.constexpr = shared.staging.shape[0]
    n = gl.to_tensor(0)
    while tl.condition(reaches(shared, n.to(gl.uint32) // STEPS), disable_licm=True):
        if n.to(gl.uint32) % STEPS == 0:
            q_tile = _q_tile(shared, n, GROUP)
            pipelines.slide(
                shared.kv, registers.uniform(q_tile.loaded - q_tile.fresh), registers.uniform(q_tile.fresh), TILES
            )
        if TURNS == 1 or n & 1 == WHICH:
            n = _step(dq, stats, shared, call, registers.uniform(n), GROUP, IN_REGISTERS)
        n = registers.afresh(n) + 1
        if n.to(gl.uint32) % STEPS == 0:
            pipelines.release(shared.q_tiles, n.to(gl.uint32) // STEPS - 1)
    registers.leave()
