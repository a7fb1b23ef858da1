"""Where a token lies in a KV cache, how FP8 is read and written, and the append."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..common.arguments import View
from ..common.pieces import Request, Requests, new_tokens
from ..common.visibility import Batching, Sequence, Sizes, pages_of
from .tiles import Keys, Rows, Scoring, TilePointers, at_run, load, place, store, within

NEW_KEYS = tl.constexpr(16)  # new tokens in a tile
FP8_MAX = tl.constexpr(448.0)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_WIDEN = tl.constexpr(
    "{ .reg .b32 w, x, y, big, zero, bias; mov.b32 w, $2; mov.b32 big, 0x78807880; mov.b32 zero, 0;"
    + " mov.b32 bias, 0x5c005c00;"
    + "".join(
        f" prmt.b32 x, w, 0, {selector}; shl.b32 x, x, 7; and.b32 x, x, 0xbf80bf80; mul.rn.f16x2 y, x, big;"
        f" fma.rn.f16x2 x, y, zero, x; mul.rn.f16x2 ${pair}, x, bias;"
        for pair, selector in enumerate(("0x9180", "0xb3a2"))
    )
    + " }"
)


class Scale(NamedTuple):
    """An FP8 cache's scales, with their strides."""

    data: tl.tensor
    batch: tl.tensor
    head: tl.tensor


class KOrV(NamedTuple):
    """The keys or the values. FP8 comes as bytes."""

    cache: View
    new: Any  # a `View`, or None without an append
    scale: Any  # a `Scale`, or None if it is 1


class KVSequence(NamedTuple):
    """One key head of one sequence. Its tokens before `length` are in the cache, and those from there to `end` new."""

    batch: tl.tensor
    head: tl.tensor
    length: tl.tensor
    end: tl.tensor
    new_begin: tl.tensor  # the first one's row of k and v
    capacity: tl.tensor
    pages: tl.tensor


class Slots(NamedTuple):
    page: tl.tensor  # the batch index, without a block table
    row: tl.tensor
    present: tl.tensor


@triton.jit
def kv_sequence(requests: Requests, request: Request, head: tl.tensor, pages: tl.tensor) -> KVSequence:
    """A bad one counts as empty, and stores nothing."""
    end = tl.maximum(request.end, 0)
    length = tl.maximum(end - new_tokens(requests, request.q_end - request.q_begin), 0)
    return KVSequence(request.batch, head, length, end, request.q_begin, requests.capacity, pages)


@triton.jit
def scale_of(x: Scale, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.full([], 1, tl.float32) if x is None else tl.load(x.data + batch * x.batch + head * x.head)


@triton.jit
def slots_of(
    kv: KVSequence,
    table: tl.tensor,
    first: tl.tensor,
    wanted: tl.tensor,
    PAGE: tl.constexpr,
    LAPS: tl.constexpr = False,
    start: tl.tensor = None,
) -> Slots:
    """The tokens from `first`. Those `wanted` lie within `capacity` of it, or of a later `start` if that is given,
    unless they are to go round in `LAPS`.
    """
    if start is None:
        slot = first % kv.capacity + tl.arange(0, wanted.shape[0])
    else:
        slot = start % kv.capacity + (first - start) + tl.arange(0, wanted.shape[0])
    slot = (slot % kv.capacity if LAPS else tl.where(slot < kv.capacity, slot, slot - kv.capacity)).to(tl.uint32)
    if table is None:
        page = kv.batch
    else:
        page = tl.load(table + kv.batch.to(tl.int64) * (kv.capacity // PAGE) + slot // PAGE, wanted, -1)
        slot, wanted = slot % PAGE, (page >= 0) & (page < kv.pages)
    return Slots(page, slot, wanted)


@triton.jit
def names_no_page(
    kv: KVSequence, table: tl.tensor, begin: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, OR_ABSENT: tl.constexpr
) -> tl.tensor:
    """Whether any of the tokens `[begin, end)` has a page past the cache's last, `OR_ABSENT` a negative one."""
    ENTRIES: tl.constexpr = 256
    width, stop = kv.capacity // PAGE, tl.where(begin < end, tl.cdiv(end, PAGE), 0)
    past = tl.zeros([ENTRIES], tl.int32)
    for first in tl.range(begin // PAGE, stop, ENTRIES, num_stages=1):
        entry = first + tl.arange(0, ENTRIES)
        page = tl.load(table + kv.batch.to(tl.int64) * width + entry % width, entry < stop, 0)
        past |= (page >= kv.pages) | (page < 0) if OR_ABSENT else page >= kv.pages
    return tl.max(past) != 0


@triton.jit
def at_slots(x: View, head: tl.tensor, slots: Slots, DIM: tl.constexpr) -> TilePointers:
    row = slots.page.to(tl.int64) * x.batch + head.to(tl.int64) * x.head + slots.row.to(tl.int64) * x.token
    return place(x.data, row, slots.present, DIM)


@triton.jit
def load_cached(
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
    ALIGNED: tl.constexpr,
) -> Keys:
    """`load_keys` for the forward kernel on a cache, whose pages `schedule` has checked."""
    column = tl.arange(0, KEYS)
    wanted = within(column, first, rows.start, rows.stop, ALIGNED)
    if batching.table is None:
        k_place = at_run(k, sequence, rows.kv_head, first, wanted, DIM)
        v_place = at_run(v, sequence, rows.kv_head, first, wanted, V_DIM)
    else:
        page = pages_of(batching, sizes, sequence, first + column, wanted, -1)
        slots = Slots(page, (first + column).to(tl.uint32) % batching.PAGE, page >= 0)
        k_place, v_place = at_slots(k, rows.kv_head, slots, DIM), at_slots(v, rows.kv_head, slots, V_DIM)
    return Keys(first, column, load(k_place), load(v_place))


@triton.jit
def _at_new(tensor: KOrV, kv: KVSequence, first: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> TilePointers:
    row = kv.new_begin + first - kv.length + tl.arange(0, wanted.shape[0])
    return at_slots(tensor.new, kv.head, Slots(kv.batch, row, wanted), DIM)


@triton.jit
def load_new(tensor: KOrV, kv: KVSequence, first: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The new tokens from `first`, as the cache holds them."""
    x = load(_at_new(tensor, kv, first, wanted, DIM))
    if tensor.cache.data.dtype.element_ty == tl.uint8:
        x = _to_fp8(tl.div_rn(x.to(tl.float32), scale_of(tensor.scale, kv.batch, kv.head)))
    return x


@triton.jit
def load_either(tensor: KOrV, kv: KVSequence, first: tl.tensor, slots: Slots, DIM: tl.constexpr) -> tl.tensor:
    """The tokens from `first`: the old ones from their slots, and the others from the new tokens."""
    new = tl.arange(0, slots.present.shape[0]) >= kv.length - first
    old = at_slots(tensor.cache, kv.head, slots, DIM)
    if tensor.cache.data.dtype.element_ty == tl.uint8:
        x = load(TilePointers(old.pointers, old.mask & ~new[:, None]))
        x = tl.where(new[:, None], load_new(tensor, kv, first, slots.present & new, DIM), x)
    else:
        x = load(
            TilePointers(tl.where(new[:, None], _at_new(tensor, kv, first, new, DIM).pointers, old.pointers), old.mask)
        )
    return x


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest even and saturates, on any GPU: adding a large power of two drops the bits that FP8 lacks."""
    size = tl.minimum(tl.abs(x), FP8_MAX)
    power = tl.maximum(size, 2.0**-6).to(tl.uint32, bitcast=True) & 0x7F800000
    large = (power + (20 << 23)).to(tl.float32, bitcast=True)
    code = ((size + large).to(tl.uint32, bitcast=True) & 31) + (power >> 20) - (121 << 3)
    return (tl.where(x == x, code, 0x7F) | (x.to(tl.uint32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """A cache's tile in the dtype of `operand`'s q. csrc/cache.cuh explains the way without FP8 instructions."""
    if x.dtype == tl.uint8:
        if _INTERPRETED:  # which runs no PTX, and reads NaN as 480
            x = tl.where(x & 0x7F == 0x7F, float("nan"), x.to(tl.float8e4nv, bitcast=True).to(tl.float32)).to(dtype)
        elif HAS_FP8:
            x = x.to(tl.float8e4nv, bitcast=True).to(dtype)
        else:
            x = tl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [x], tl.float16, True, 4).to(dtype)
    return x


@triton.jit
def widen_once(x: tl.tensor, dtype: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """`widen` for a block whose warps all multiply by the whole tile: they share the work, through shared memory.

    Triton would have each warp widen all of it, but it moves no change of layout across a copy that is not pure.
    From sm_100 to sm_110 the tile goes through shared memory anyway, and a loop with such a copy does not compile.
    """
    TENSOR_MEMORY: tl.constexpr = cuda_capability_geq(10) and not cuda_capability_geq(12)
    if x.dtype == tl.uint8:
        x = widen(x, dtype, HAS_FP8)
        if dtype == tl.float16 and not _INTERPRETED and not TENSOR_MEMORY:
            x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float16, is_pure=False, pack=2)
    return x


@triton.jit
def operand(
    q: tl.tensor, scoring: Scoring, k_scale: Scale, batch: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """q as it is multiplied by an FP8 cache, and the gain for its scores.

    FP8 converts cheaply only to float16, so bfloat16 rows go there too. A power of two first brings each one's largest
    element near the top of float16, which makes that exact down to 2^-31 of it.
    """
    gain = scale_of(k_scale, batch, head)
    if scoring.gain is not None:
        gain *= scoring.gain
    if q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        bits = tl.maximum(tl.max(wide.to(tl.int32, bitcast=True) & 0x7F800000, 1), 15 << 23)[:, None] - (14 << 23)
        q = (wide * ((254 << 23) - bits).to(tl.float32, bitcast=True)).to(tl.float16)
        gain *= bits.to(tl.float32, bitcast=True)
    return q, gain


@triton.jit
def append(
    k: KOrV,
    v: KOrV,
    kv: KVSequence,
    table: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Stores one of `parts` shares of the new tokens that the cache keeps."""
    start, stop = tl.maximum(kv.length, kv.end - kv.capacity) + part * NEW_KEYS, kv.end
    for step in tl.range(tl.cdiv(stop - start, parts * NEW_KEYS), num_stages=1):  # from 0, as in `cache_softmax.py`
        first = start + step * parts * NEW_KEYS
        slots = slots_of(kv, table, first, tl.arange(0, NEW_KEYS) < stop - first, PAGE)
        store(at_slots(k.cache, kv.head, slots, DIM), load_new(k, kv, first, slots.present, DIM))
        store(at_slots(v.cache, kv.head, slots, V_DIM), load_new(v, kv, first, slots.present, V_DIM))
