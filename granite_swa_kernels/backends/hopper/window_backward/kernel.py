"""The entry point, which allocates the shared memory and starts the warpgroups. `__init__.py` has the overview."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.arguments import SIZES, View
from ...common.visibility import Batching, Sizes, tile_count
from .. import pipelines, ranges, tiles
from ..tiles import ROWS, Call
from ..transfers import GlobalTensor
from .keys import Product, dkv_consumer
from .queries import dq_consumer
from .schedule import produce
from .shared import DOUT, FIELDS, TILES, TOKENS, Gradient, Q, Shared, new_weights


@gluon.jit
def _new_steps(DTYPE: gl.constexpr, COUNT: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.jit(do_not_specialize=[*SIZES, "count_blocks"])
def window_backward(
    q_descriptor: tma.tensor_descriptor,
    dout_descriptor: tma.tensor_descriptor,
    dq_descriptor: tma.tensor_descriptor,
    k_descriptor: tma.tensor_descriptor,
    v_descriptor: tma.tensor_descriptor,
    dk_descriptor: tma.tensor_descriptor,
    dv_descriptor: tma.tensor_descriptor,
    dq_view: View,
    k_view: View,
    v_view: View,
    dk_view: View,
    dv_view: View,
    lse: gl.tensor,
    dlse: gl.tensor,
    stats: gl.tensor,
    arrivals: gl.tensor,
    count_blocks: gl.tensor,
    batching: Batching,
    scale: gl.tensor,
    batch: gl.tensor,
    heads: gl.tensor,
    q_len: gl.tensor,
    k_len: gl.tensor,
    lo: gl.tensor,
    hi: gl.tensor,
    GROUP: gl.constexpr,
    STAGES: gl.constexpr,
    KEY_STAGES: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
    SPREAD: gl.constexpr,
) -> None:
    """With head dim 64 one consumer holds both dK and dV, and two dQ consumers take the steps in turn."""
    DIM: gl.constexpr = k_descriptor.block_shape[3]
    DQ_CONSUMERS: gl.constexpr = 128 // DIM
    gl.static_assert(STAGES % DQ_CONSUMERS == 0, "a consumer waits only for its own stages, so each must keep its own")
    gl.static_assert(KEY_STAGES >= TILES, "five tiles are in use at once")
    gl.static_assert(not SPREAD or DQ_CONSUMERS == 1, "dQ is spread over two dK/dV consumers")
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), scale)
    k, v = GlobalTensor(k_descriptor, k_view), GlobalTensor(v_descriptor, v_view)
    dq = GlobalTensor(dq_descriptor, dq_view)
    dk, dv = GlobalTensor(dk_descriptor, dk_view), GlobalTensor(dv_descriptor, dv_view)
    inputs = q_descriptor, dout_descriptor, lse, dlse
    q = _new_steps(k_descriptor.dtype, STAGES, DIM)
    kv = tiles.new_tiles(k_descriptor, KEY_STAGES), tiles.new_tiles(v_descriptor, KEY_STAGES)
    rows: gl.tuple = q, _new_steps(k_descriptor.dtype, STAGES, DIM), pipelines.new_words(gl.float32, STAGES, ROWS)
    rows += (pipelines.new_words(gl.int64, STAGES, ROWS),)
    if dlse is not None:
        rows += (pipelines.new_words(gl.float32, STAGES, ROWS),)
    shared = Shared(
        pipelines.new_records(4, 3, FIELDS),
        pipelines.new(KEY_STAGES, 1, 3 if SPREAD else DQ_CONSUMERS, kv),
        pipelines.new(STAGES, 2, 3 - DQ_CONSUMERS, rows),
        new_weights(q, DQ_CONSUMERS, 1),
        new_weights(q, DQ_CONSUMERS, 3 if SPREAD else 1),  # read for dK, and for each part of dQ
    )
    # In bfloat16 dS takes the scale for free. In float16 a small scale would make it underflow.
    epilogue_scale = None if q.dtype == gl.bfloat16 else scale
    dq_staging = _new_steps(q.dtype, 2, 64) if SPREAD else _new_steps(q.dtype, DQ_CONSUMERS, DIM)
    queries = Gradient(dq, epilogue_scale, dq_staging)
    keys = Product(Gradient(dk, epilogue_scale, tiles.new_tiles(dk_descriptor, 1)), rows[Q], shared.ds)
    values = Product(Gradient(dv, None, tiles.new_tiles(dv_descriptor, 1)), rows[DOUT], shared.p)
    own = ranges.share(tile_count(batching, call.sizes, q_len, 1, TOKENS) * heads, arrivals, count_blocks)
    if DQ_CONSUMERS == 1:
        gl.warp_specialize(
            [
                (dq_consumer, (queries, stats, shared, call, GROUP, IN_REGISTERS, OVERLAP, SPREAD, 0)),
                (dkv_consumer, ((keys,), queries, shared, GROUP, 0 if SPREAD else None)),
                (dkv_consumer, ((values,), queries, shared, GROUP, 1 if SPREAD else None)),
                (produce, (inputs, k, v, shared, call, own, GROUP)),
            ],
            [4, 4, 4],
            [176, 176, 32],
        )
    else:
        gl.warp_specialize(
            [
                (dq_consumer, (queries, stats, shared, call, GROUP, IN_REGISTERS, OVERLAP, False, 0)),
                (dq_consumer, (queries, stats, shared, call, GROUP, IN_REGISTERS, OVERLAP, False, 1)),
                (dkv_consumer, ((values, keys), queries, shared, GROUP, None)),
                (produce, (inputs, k, v, shared, call, own, GROUP)),
            ],
            [4, 4, 4],
            [144, 176, 48],
        )
