"""Turns the forward kernels' scores into weights with one fused multiply-add each, and a rare branch for huge ones.

`common/softmax.py` says what goes wrong with those. Without the branch, its cure would cost every score an instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import HUGE
from .tiles import by_row


@gluon.constexpr_function
def _exponents(count: int) -> str:
    """Triton branches only on what a whole warpgroup agrees on, so this is PTX on a thread's `count` scores.

    They come in pairs from its two rows in turn. The operands are as many results, scores, scales and maxima.
    """
    scale, maxima = f"${2 * count}", (f"${3 * count}", f"${3 * count + 2}")
    rows = [i // 2 % 2 for i in range(count)]
    lines = [".reg .pred p; .reg .f32 x, size0, size1, shift0, shift1, before0, before1, after0, after1;"]
    lines += [f"abs.f32 size{row}, {maxima[row]}; neg.f32 shift{row}, {maxima[row]};" for row in range(2)]
    lines += [
        f"max.f32 x, size0, size1; setp.ge.f32 p, x, {HUGE.value};",
        "vote.sync.any.pred p, p, -1; @!p bra.uni FUSED;",
    ]
    for row in range(2):
        lines += [f"setp.ge.f32 p, size{row}, {HUGE.value};"]
        lines += [f"selp.f32 before{row}, {scale}, 1.0, p; selp.f32 after{row}, 1.0, {scale}, p;"]
    for i, row in enumerate(rows):
        lines += [f"mul.rn.f32 x, ${count + i}, before{row}; fma.rn.f32 ${i}, x, after{row}, shift{row};"]
    lines += ["bra.uni DONE;", "FUSED:"]
    lines += [f"fma.rn.f32 ${i}, ${count + i}, {scale}, shift{row};" for i, row in enumerate(rows)]
    return "\n".join(["{", *lines, "DONE:", "}"])


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=f"] * count + ["f"] * 3 * count)


@gluon.jit
def weights(x: gl.tensor, scale: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    """`2 ** (x * scale - row_max)` of an accumulator tile. A huge row's products are rounded as its maximum was."""
    COUNT: gl.constexpr = x.shape[1] // 2
    operands = x, scale, by_row(row_max, x)
    return gl.exp2(gl.inline_asm_elementwise(_exponents(COUNT), _constraints(COUNT), operands, x.dtype, False, COUNT))
