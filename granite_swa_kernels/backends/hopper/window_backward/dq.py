"""dQ of a step, which is dS times K. Either the dQ consumer gives it, or each dK/dV consumer 64 of its columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.arguments import View
from .. import masks, registers, tiles, transfers
from ..compat import barrier, reinterpret, tma_store
from ..pipelines import K, buffer, buffers, slot
from ..tiles import ROWS, TileOrigin
from .shared import PAIR, STRIPS, SUBTILE, TILES, Gradient, Shared, Step, head_and_query, in_first_subtile, read_q_tile


@gluon.jit
def _store(
    dq: Gradient,
    staging: gl.shared_memory_descriptor,
    shared: Shared,
    step: Step,
    COLUMN: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """`staging` is `[2, PAIR, columns]`."""
    q_tile, descriptor, view = read_q_tile(shared, step.q_index), dq.result.descriptor, dq.result.view
    if gl.minimum(q_tile.begin + 2 * SUBTILE, descriptor.shape[3]) <= q_tile.end:
        for pair in gl.static_range(2):
            head, query = head_and_query(step, pair * PAIR, GROUP)
            tma_store(
                descriptor, [q_tile.batch, q_tile.kv_head, head, q_tile.begin + query, COLUMN], staging.index(pair)
            )
    else:
        columns = View(view.data + COLUMN, view.batch, view.token, view.head)
        for row in gl.static_range(0, ROWS, SUBTILE):
            head, query = head_and_query(step, row, GROUP)
            origin = TileOrigin(q_tile.batch, q_tile.kv_head * GROUP + head, q_tile.begin + query)
            rows = staging.index(row // PAIR).slice(row % PAIR, SUBTILE, 0)
            transfers.store_rows(columns, rows, origin, 0, gl.where(head < GROUP, q_tile.end, 0))


@gluon.jit
def from_registers(dq: Gradient, ds: gl.tuple, shared: Shared, step: Step, GROUP: gl.constexpr) -> None:
    """`ds` has the step's `STRIPS`, in 16 bits."""
    staging = slot(dq.staging, step.n)
    DIM: gl.constexpr = staging.shape[1]
    newest, oldest = masks.split_pairs(ds[STRIPS - 1], gl.where(in_first_subtile(step, GROUP), 32, 0))
    ds = (oldest,) + ds[: STRIPS - 1] + (newest,)
    acc = tiles.zeros(DIM)  # [ROWS, DIM]
    for i in gl.static_range(TILES):
        k = buffer(shared.kv, step.oldest + i, K)
        acc = hopper.warpgroup_mma(
            tiles.as_operand(tiles.join(ds[2 * i : 2 * i + 2]), k), k, acc, use_acc=i > 0, is_async=True
        )
        if i == TILES - 1 or (i == TILES - 2 and DIM > 64):  # the matmuls have registers for four tiles of dS
            acc = hopper.warpgroup_mma_wait(0, deps=[acc])
    if dq.scale is not None:
        acc *= dq.scale
    # Each pair of heads together, and within it 64 columns at a time: one TMA store then takes a pair.
    boxes = acc.to(staging.dtype).reshape([2, PAIR, DIM // 64, 64]).permute((0, 2, 1, 3)).reshape([DIM, 64])
    transfers.stage(reinterpret(staging, staging.dtype, [DIM, 64], staging.layout), boxes)
    _store(dq, reinterpret(staging, staging.dtype, [2, PAIR, DIM], staging.layout), shared, step, 0, GROUP)


@gluon.jit
def _keys(shared: Shared, step: Step, strip: gl.tensor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[64, SUBTILE]`: K from column `64 * WHICH`, transposed, of one of the q tile's ten strips of keys."""
    k = buffer(shared.kv, step.oldest + (strip >> 1), K)
    return reinterpret(k, k.dtype, [4, SUBTILE, 64], k.layout).index(2 * WHICH + (strip & 1)).permute((1, 0))


@gluon.jit
def from_shared(dq: Gradient, shared: Shared, step: Step, WHICH: gl.constexpr, GROUP: gl.constexpr) -> None:
    """The 64 columns from `64 * WHICH`, transposed and a pair of heads at a time, which takes only 16 registers."""
    staging = dq.staging.index(WHICH)
    staging = reinterpret(staging, staging.dtype, [2, PAIR, 64], staging.layout)
    tma.store_wait(0)
    barrier()
    for pair in gl.static_range(2):
        middle, edge = [x.slice(pair * PAIR, PAIR, 0) for x in buffers(shared.ds, step.n)]
        step = Step(step.n, step.q_index, registers.afresh(step.oldest))  # or the keys' addresses are held for both
        strip = gl.where(head_and_query(step, pair * PAIR, GROUP)[1] < SUBTILE, 0, STRIPS)
        acc = tiles.start_scores(_keys(shared, step, strip, WHICH), edge)  # [64, PAIR]
        for i in gl.static_range(STRIPS - 1):
            ds = middle.slice(i * SUBTILE, SUBTILE, 1).permute((1, 0))
            acc = hopper.warpgroup_mma(_keys(shared, step, i + 1, WHICH), ds, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        if dq.scale is not None:
            acc *= dq.scale
        staging.index(pair).store(acc.to(staging.dtype).permute((1, 0)))
    hopper.fence_async_shared()
    barrier()
    _store(dq, staging, shared, step, 64 * WHICH, GROUP)
