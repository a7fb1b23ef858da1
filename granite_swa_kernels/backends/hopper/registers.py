"""Keeps LLVM and ptxas from computing early, and so holding in registers, what a warpgroup has no room for.

None of these changes a value. Each use says what would otherwise be hoisted or kept, and so spilled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """An int32 that the warp agrees on. After a shuffle ptxas knows that, and cannot hoist work on it from a loop."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def here(x: gl.tensor) -> gl.tensor:
    """`x`, such that LLVM computes nothing from it ahead of this point. ptxas sees through it, so it is free."""
    if x.dtype.primitive_bitwidth == 64:
        x = gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [x], x.dtype, False, 1)
    else:
        x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)
    return x


@gluon.jit
def zero_from(n: gl.tensor) -> gl.tensor:
    """0 for a count `n`. No compiler knows that, so what it is added to is not computed before `n` is."""
    return here(n) >> 31


@gluon.jit
def afresh(n: gl.tensor) -> gl.tensor:
    """The count `n`. What follows from it is computed again, not kept in registers from its last use."""
    return n + zero_from(n)


@gluon.jit
def moved(x: gl.tensor, zero: gl.tensor) -> gl.tensor:
    """A copy of the float32 `x` that ptxas makes at this point. `zero` comes from `zero_from`."""
    return gl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [x, zero], x.dtype, False, 1)


@gluon.jit
def block_index() -> gl.tensor:
    """Read by each warpgroup, so that none keeps a copy for another."""
    return gl.inline_asm_elementwise("mov.u32 $0, %ctaid.x;", "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _exit(tag: int) -> str:
    return f"exit; // {tag}"


@gluon.jit
def leave(TAG: gl.constexpr = 0) -> None:
    """Ends a warpgroup, once TMA has read what it stores. Every warpgroup of a kernel must end so, or none.

    Triton would send it back to wait for more work, and so keep other warpgroups' values in its registers. LLVM joins
    the exits of two that have the same `TAG`, and may then hold a barrier's number in a register throughout.
    """
    tma.store_wait(0)
    gl.inline_asm_elementwise(_exit(TAG), "=r", [], gl.int32, False, 1)
    gl.assume(gl.to_tensor(False))  # tells LLVM
