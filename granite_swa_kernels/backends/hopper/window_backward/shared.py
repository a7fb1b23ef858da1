"""What the warpgroups pass to each other in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.visibility import Band, Sequence
from .. import pipelines, registers, triangles
from ..compat import reinterpret
from ..pipelines import Pipeline
from ..tiles import ROWS, rows_of
from ..transfers import GlobalTensor
from ..triangles import WIDTH

TOKENS = gl.constexpr(32)  # of a q tile, and of a tile of keys
SUBTILE = gl.constexpr(TOKENS.value // 2)  # tokens
PAIR = gl.constexpr(2 * SUBTILE.value)  # the rows of a step that are one subtile of two heads
TILES = gl.constexpr(WIDTH.value // TOKENS.value + 1)  # that a q tile's queries see
STRIPS = gl.constexpr(WIDTH.value // SUBTILE.value + 1)  # that a subtile sees: eight of `MIDDLE`, then `EDGE`


class QTile(NamedTuple):
    """32 queries of one key head. The consumers have no registers for this, and read a field when they need it."""

    new_kv: gl.tensor  # the tiles of keys that the q tile before did not have; 0 after the block's last q tile
    kv_loaded: gl.tensor  # the tiles of keys so far, these included
    last: gl.tensor  # whether no later q tile adds to these keys
    batch: gl.tensor
    kv_head: gl.tensor
    begin: gl.tensor  # the first query
    end: gl.tensor  # of the sequence's queries
    owned: gl.tensor  # whether this block gives dQ, or only passes here to complete its last keys
    owned_begin: gl.tensor  # the keys whose dK and dV this block gives
    owned_end: gl.tensor
    masked: gl.tensor  # whether the scores need a mask, which the remaining fields describe
    lo: gl.tensor
    hi: gl.tensor
    keys_begin: gl.tensor
    keys_end: gl.tensor
    holes: gl.tensor


FIELDS = gl.constexpr(len(QTile._fields))
Q, DOUT, LSE, STATS_AT, DLSE = (gl.constexpr(i) for i in range(5))  # the buffers of `Shared.rows`
MIDDLE, EDGE = gl.constexpr(0), gl.constexpr(1)  # those of P and of dS


class Step(NamedTuple):
    n: gl.tensor  # the block's steps before this one
    q_index: gl.tensor  # its q tiles before this one's
    oldest: gl.tensor  # its tiles of keys before this one's


class Shared(NamedTuple):
    q_tiles: Pipeline  # [FIELDS]
    kv: Pipeline  # K and V, each [TOKENS, DIM]
    # Of a step: q and dO, each [ROWS, DIM]. Then, each [ROWS]: the base-2 LSE, the offset of the row's statistics or -1
    # if this block does not give them, and dlse. The dK/dV consumers release it.
    rows: Pipeline
    p: Pipeline
    ds: Pipeline


class Gradient(NamedTuple):
    result: GlobalTensor
    scale: gl.tensor  # None if the matmuls give it scaled
    staging: gl.shared_memory_descriptor


@gluon.jit
def new_weights(like: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    """For P or dS of a step. Each subtile of a q tile sees 144 of its 160 keys.

    `MIDDLE` has the 128 that both see. `EDGE` has the oldest 16 in the rows of the first subtile, and the newest 16 in
    the others.
    """
    middle = gl.allocate_shared_memory(like.dtype, [STAGES, ROWS, WIDTH], gl.NVMMASharedLayout(128, 16))
    edge = gl.allocate_shared_memory(like.dtype, [STAGES, ROWS, SUBTILE], gl.NVMMASharedLayout(32, 16))
    return pipelines.new(STAGES, 1, READERS, (middle, edge))


@gluon.constexpr_function
def step_count(group: int) -> int:
    """Of a q tile. Each subtile of the q tile has as many pairs of heads."""
    return (group + 1) // 2


@gluon.jit
def head_and_query(step: Step, row: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The head within the group, and the query within the q tile, of a row of the step."""
    pair = 2 * (step.n - step.q_index * step_count(GROUP)) + row // PAIR
    second = (pair >= step_count(GROUP)).to(gl.int32)
    return 2 * (pair - second * step_count(GROUP)) + row // SUBTILE % 2, second * SUBTILE + row % SUBTILE


@gluon.jit
def in_first_subtile(step: Step, GROUP: gl.constexpr) -> gl.tensor:
    """`[ROWS, 1]`."""
    return (2 * (step.n - step.q_index * step_count(GROUP)) + rows_of(SUBTILE) // PAIR < step_count(GROUP))[:, None]


@gluon.jit
def tma_box(tile: gl.shared_memory_descriptor, ROW: gl.constexpr, COLUMN: gl.constexpr) -> gl.shared_memory_descriptor:
    """What one TMA copy moves of a step's tile: 64 columns of a pair of heads."""
    SHAPE: gl.constexpr = [tile.shape[1] // 32, PAIR, 64]
    return reinterpret(tile, tile.dtype, SHAPE, tile.layout).index(COLUMN // 32 + ROW // 32)


@gluon.jit
def read_q_tile(shared: Shared, n: gl.tensor) -> QTile:
    x = pipelines.fields(shared.q_tiles, n, 0, FIELDS)
    return QTile(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15])


@gluon.jit
def first_key(q_tile: QTile) -> gl.tensor:
    return triangles.first_key(q_tile.hi, q_tile.begin)


@gluon.jit
def sequence_of(q_tile: QTile) -> Sequence:
    """The sequence from this q tile on."""
    keys = Band(q_tile.lo, q_tile.hi, q_tile.keys_begin, q_tile.keys_end)
    queries = Band(1 - q_tile.hi, 1 - q_tile.lo, q_tile.begin, q_tile.end)
    return Sequence(q_tile.batch, keys.begin, keys.end, keys, queries, q_tile.holes != 0)


@gluon.jit
def has_q_tile(shared: Shared, n: gl.tensor) -> gl.tensor:
    """Waits for q tile `n`, and tells whether the block has one."""
    pipelines.wait(shared.q_tiles, n)
    return registers.uniform(read_q_tile(shared, n).new_kv) > 0


@gluon.jit
def slide_window(shared: Shared, q_index: gl.tensor, kv_loaded: gl.tensor) -> gl.tensor:
    """Waits for a q tile's new tiles of keys, and releases those that it does not see. Returns their count so far."""
    return pipelines.slide(shared.kv, kv_loaded, registers.uniform(read_q_tile(shared, q_index).new_kv), TILES)
