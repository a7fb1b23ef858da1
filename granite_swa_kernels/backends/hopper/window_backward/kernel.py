"""Shares out the block's shared memory and registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.arguments import SIZES, View
from ...common.visibility import Batching, Sizes, tile_count
from .. import pipelines, ranges, tiles
from ..tiles import ROWS, Call
from ..transfers import Array
from .keys import Gradient, dkv_consumer
from .queries import dq_consumer
from .schedule import produce
from .shared import DOUT, FIELDS, TILES, TOKENS, Q, Shared, new_weights


@gluon.jit
def _new_steps(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT, ROWS, like.block_shape[3]], gl.NVMMASharedLayout(128, 16))


@gluon.jit(do_not_specialize=[*SIZES, "counted"])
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
    word: gl.tensor,
    counted: gl.tensor,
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
) -> None:
    """With head dim 64 one consumer holds both dK and dV, and two dQ consumers take the steps in turn."""
    DIM: gl.constexpr = k_descriptor.block_shape[3]
    TURNS: gl.constexpr = 128 // DIM
    gl.static_assert(STAGES % TURNS == 0, "a stage must always go to the same consumer, which waits only for its own")
    gl.static_assert(KEY_STAGES >= TILES, "five tiles are in use at once")
    call = Call(batching, Sizes(batch, heads, q_len, k_len, lo, hi), scale)
    k, v = Array(k_descriptor, k_view), Array(v_descriptor, v_view)
    dq, dk, dv = Array(dq_descriptor, dq_view), Array(dk_descriptor, dk_view), Array(dv_descriptor, dv_view)
    inputs = q_descriptor, dout_descriptor, lse, dlse
    q = _new_steps(k_descriptor, STAGES)
    kv = tiles.new_tiles(k_descriptor, KEY_STAGES), tiles.new_tiles(v_descriptor, KEY_STAGES)
    rows: gl.tuple = q, _new_steps(k_descriptor, STAGES), pipelines.new_words(gl.float32, STAGES, ROWS)
    if dlse is not None:
        rows += (pipelines.new_words(gl.float32, STAGES, ROWS),)
    shared = Shared(
        pipelines.new_records(4, 3, FIELDS),
        pipelines.new(KEY_STAGES, 1, TURNS, kv),
        pipelines.new(STAGES, 2, 3 - TURNS, rows),
        new_weights(q, TURNS),
        new_weights(q, TURNS),
        _new_steps(k_descriptor, TURNS),
    )
    keys = Gradient(dk, scale, rows[Q], shared.ds, tiles.new_tiles(dk_descriptor, 1))
    values = Gradient(dv, None, rows[DOUT], shared.p, tiles.new_tiles(dv_descriptor, 1))
    own = ranges.share(tile_count(batching, call.sizes, q_len, 1, TOKENS) * heads, word, counted)
    if TURNS == 1:
        gl.warp_specialize(
            [
                (dq_consumer, (dq, stats, shared, call, GROUP, IN_REGISTERS, 0)),
                (dkv_consumer, ((keys,), shared, GROUP)),
                (dkv_consumer, ((values,), shared, GROUP)),
                (produce, (inputs, k, v, shared, call, own, GROUP)),
            ],
            [4, 4, 4],
            [176, 176, 32],
        )
    else:
        gl.warp_specialize(
            [
                (dq_consumer, (dq, stats, shared, call, GROUP, IN_REGISTERS, 0)),
                (dq_consumer, (dq, stats, shared, call, GROUP, IN_REGISTERS, 1)),
                (dkv_consumer, ((values, keys), shared, GROUP)),
                (produce, (inputs, k, v, shared, call, own, GROUP)),
            ],
            [4, 4, 4],
            [144, 176, 48],
        )
