"""Tiles of tokens: their layouts, masks and products."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.softmax import LOG2E
from ..common.visibility import Batching, Sequence, Sizes
from .registers import here, zero_from

ROWS = gl.constexpr(64)  # of one warpgroup's matmul


class Call(NamedTuple):
    batching: Batching
    sizes: Sizes
    scale: gl.tensor


class TileOrigin(NamedTuple):
    """The tokens from `first` of one head."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand(columns: int) -> gl.DotOperandLayout:
    """The left operand of a product with `columns` columns."""
    return gl.DotOperandLayout(0, accumulator(columns), 2)


@gluon.jit
def sizes_of(call: Call, n: gl.tensor = None) -> Sizes:
    """What LLVM derives from the sizes it would otherwise compute once for all warpgroups, and spill.

    With a loop's count `n`, ptxas cannot move that work out of the loop either.
    """
    zero = 0 if n is None else zero_from(n)
    x = [here(size) + zero for size in call.sizes]
    return Sizes(x[0], x[1], x[2], x[3], x[4], x[5])


@gluon.jit
def base2_scale(call: Call) -> gl.tensor:
    return here(call.scale) * LOG2E  # not once for all warpgroups, as in `sizes_of`


@gluon.jit
def rows_of(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(COLUMNS)))


@gluon.jit
def columns_of(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator(COLUMNS)))


@gluon.jit
def zeros(COLUMNS: gl.constexpr, HEIGHT: gl.constexpr = ROWS) -> gl.tensor:
    return gl.zeros([HEIGHT, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def split(parts: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Cuts each tile into `COUNT` runs of columns. This and `join` only rename registers."""
    for level in gl.static_range(3):
        if 1 << level < COUNT:
            halves: gl.tuple = ()
            for i in gl.static_range(len(parts)):
                halves += _halves(parts[i])
            parts = halves
    return parts


@gluon.jit
def join(parts: gl.tuple) -> gl.tensor:
    """Two, four or eight tiles side by side."""
    for _level in gl.static_range(3):
        if len(parts) > 1:
            pairs: gl.tuple = ()
            for i in gl.static_range(0, len(parts), 2):
                pairs += (_beside(parts[i], parts[i + 1]),)
            parts = pairs
    return parts[0]


@gluon.jit
def _halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    COLUMNS: gl.constexpr = x.shape[1] // 2
    left, right = gl.split(x.reshape([x.shape[0], 2, COLUMNS]).permute((0, 2, 1)))
    return gl.convert_layout(left, accumulator(COLUMNS), True), gl.convert_layout(right, accumulator(COLUMNS), True)


@gluon.jit
def _beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = 2 * left.shape[1]
    x = gl.join(left, right).permute((0, 2, 1)).reshape([left.shape[0], COLUMNS])
    return gl.convert_layout(x, accumulator(COLUMNS), True)


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """The 16-bit `x` as float32."""
    if x.dtype == gl.bfloat16:  # two instructions a pair, where Triton's conversion takes three
        PTX: gl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
        x = gl.inline_asm_elementwise(PTX, "=r,=r,r", [x], gl.float32, True, 2)
    return x.to(gl.float32)


@gluon.jit
def by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row of the tile `like`, ready to be broadcast."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * by_row(factor, x)


@gluon.jit
def as_operand(x: gl.tensor, like: gl.shared_memory_descriptor) -> gl.tensor:
    """`x`, ready to be multiplied by a tile of the type and width of `like`."""
    return gl.convert_layout(x.to(like.dtype), operand(like.shape[len(like.shape) - 1]))


@gluon.jit
def start_scores(a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts `a @ b.T`."""
    return hopper.warpgroup_mma(a, b.permute((1, 0)), zeros(b.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def new_tiles(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    block: gl.constexpr = descriptor.block_type
    shape: gl.constexpr = [COUNT, block.shape[2], block.shape[3]]
    return gl.allocate_shared_memory(
        block.element_ty, shape, gl.NVMMASharedLayout(128, block.element_ty.primitive_bitwidth)
    )


@gluon.jit
def q_batch(call: Call, sequence: Sequence) -> gl.tensor:
    """On a cache, k has a batch axis even if q is packed."""
    return sequence.batch if call.batching.cu_q is None else gl.to_tensor(0)


@gluon.jit
def batch_head(call: Call, origin: TileOrigin, GROUP: gl.constexpr) -> gl.tensor:
    return origin.batch.to(gl.int64) * here(call.sizes.heads) * GROUP + origin.head  # as in `sizes_of`
