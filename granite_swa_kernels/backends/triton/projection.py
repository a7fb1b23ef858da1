"""One token through linear layers, with what comes before and after them, in one launch that reads each weight once."""

import triton
import triton.language as tl

from ..common import dependent
from ..common.arguments import contiguous, power_of_two
from ..common.launching import launch
from ..problem import ProjectionProblem
from ..recording import fixed

MOST_WORDS = 80  # of weights in a thread's registers
ACCESS = 256  # elements that a warp loads at once


def project(problem: ProjectionProblem, out: tl.tensor) -> None:
    rows, width = map(fixed, problem.weight.shape)
    k_rows = 0 if problem.k_weight is None else fixed(problem.k_weight.shape[0])
    pairs, warps = _tile(problem, width)
    span = pairs if problem.cos is None else fixed(problem.cos.shape[0])
    if k_rows and (span % pairs or rows % (2 * span) or k_rows % (2 * span)):  # a block stays within a head
        pairs, span = 1, 1 if problem.cos is None else span
    columns = power_of_two(width, 8, ACCESS * warps)
    blocks = -(-fixed(out.shape[0]) // (pairs if problem.gate is not None else 2 * pairs))
    weights = problem.weight, problem.gate, problem.k_weight, problem.v_weight
    small = map(contiguous, (problem.x, problem.norm, problem.cos, problem.sin, problem.residual))
    numbers = problem.eps, problem.gain, rows, k_rows, width, span, pairs, columns
    launch(project_token, blocks, *weights, *small, out, *numbers, num_warps=warps, **dependent.options(problem.early))


def _tile(problem: ProjectionProblem, width: int) -> tuple[int, int]:
    """A block's pairs of rows, and its warps. At the 2b model's sizes these were the fastest tried on an H100."""
    if width > 4096:
        pairs, warps = 1, 16
    elif problem.gate is not None:
        pairs, warps = 1, 2
    elif problem.k_weight is None and problem.residual is None:
        pairs, warps = 1, 1
    else:
        pairs, warps = 2, 2
    return pairs, power_of_two(-(-pairs * width // (32 * MOST_WORDS)), warps, 32)


@triton.jit
def _load(at: tl.tensor, valid: tl.tensor, MASKED: tl.constexpr, WEIGHTS: tl.constexpr = False) -> tl.tensor:
    POLICY: tl.constexpr = "evict_first" if WEIGHTS else ""
    if MASKED:
        x = tl.load(at, valid, 0.0, eviction_policy=POLICY)
    else:
        x = tl.load(at, eviction_policy=POLICY)
    return x


@triton.jit
def project_token(
    weight: tl.tensor,
    gate: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    ROWS: tl.constexpr,
    K_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A block takes `PAIRS` pairs of rows, a and b: a gate's row and its partner, or else rows `SPAN` apart."""
    start, n, column = tl.program_id(0) * PAIRS, tl.arange(0, PAIRS), tl.arange(0, COLUMNS)[None, :]
    TOTAL: tl.constexpr = ROWS + 2 * K_ROWS
    APART: tl.constexpr = SPAN if gate is None else 0
    RAGGED: tl.constexpr = TOTAL % (2 * PAIRS) != 0
    first = start // SPAN * 2 * SPAN + start % SPAN if gate is None else start
    offset = first.to(tl.int64) * WIDTH
    a_at = weight + offset if gate is None else gate + offset
    if k_weight is not None:
        if first >= ROWS + K_ROWS:
            a_at = v_weight + (offset - (ROWS + K_ROWS) * WIDTH)
        elif first >= ROWS:
            a_at = k_weight + (offset - ROWS * WIDTH)
    b_at = a_at + APART * WIDTH if gate is None else weight + offset
    a_valid, b_valid = first + n < TOTAL, first + APART + n < TOTAL

    a_tiles: tl.tuple = ()  # of [PAIRS, COLUMNS]
    b_tiles: tl.tuple = ()
    for done in tl.static_range(0, WIDTH, COLUMNS):
        tile, inside = n[:, None] * WIDTH + column + done, column < WIDTH - done
        a_tiles += (_load(a_at + tile, a_valid[:, None] & inside, RAGGED or done + COLUMNS > WIDTH, True),)
        b_tiles += (_load(b_at + tile, b_valid[:, None] & inside, RAGGED or done + COLUMNS > WIDTH, True),)
    dependent.wait(EARLY)
    if tl.num_programs(1) > 1:  # never, but it keeps ptxas from widening the weights first, in twice the registers
        return

    a, b = tl.zeros([PAIRS, COLUMNS], tl.float32), tl.zeros([PAIRS, COLUMNS], tl.float32)
    squares = tl.zeros([1, COLUMNS], tl.float32)
    for done in tl.static_range(0, WIDTH, COLUMNS):
        part = _load(x + done + column, column < WIDTH - done, done + COLUMNS > WIDTH).to(tl.float32)
        if norm is not None:
            squares += part * part
            part *= _load(norm + done + column, column < WIDTH - done, done + COLUMNS > WIDTH).to(tl.float32)
        a += a_tiles[done // COLUMNS].to(tl.float32) * part
        b += b_tiles[done // COLUMNS].to(tl.float32) * part
    if norm is not None:
        gain *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    a, b = tl.sum(a, 1) * gain, tl.sum(b, 1) * gain  # [PAIRS]

    if cos is not None:
        if first < ROWS + K_ROWS:
            c, s = tl.load(cos + start % SPAN + n).to(tl.float32), tl.load(sin + start % SPAN + n).to(tl.float32)
            a, b = a * c - b * s, b * c + a * s
    if residual is not None:
        a += _load(residual + first + n, a_valid, RAGGED)
        b += _load(residual + first + APART + n, b_valid, RAGGED)
    if gate is None:
        tl.store(out + first + n, a, a_valid if RAGGED else None)
        tl.store(out + first + APART + n, b, b_valid if RAGGED else None)
    else:
        tl.store(out + first + n, a * tl.sigmoid(a) * b)
