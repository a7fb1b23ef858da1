"""The two functions of `fold` for a GPU, each a single pass over `out`. Head dims are contiguous powers of two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 32


@triton.jit
def _tile(tokens, heads, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Heads vary fastest, so that neighbouring programs touch neighbouring memory."""
    rows = (tl.program_id(0) // heads * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    return tl.program_id(1).to(tl.int64), rows, (tl.program_id(0) % heads).to(tl.int64), rows < tokens


@triton.jit
def _fold(  # type: ignore[no-untyped-def]
    out, lse, sinks, tokens, heads, out_b, out_s, out_h, lse_b, lse_h, lse_s, DIM: tl.constexpr, ROWS: tl.constexpr
):
    batch, rows, head, inside = _tile(tokens, heads, ROWS)
    out += batch * out_b + rows[:, None] * out_s + head * out_h + tl.arange(0, DIM)
    lse += batch * lse_b + head * lse_h + rows * lse_s
    values, before = tl.load(out, inside[:, None]), tl.load(lse, inside, 0.0)
    sink = tl.load(sinks + head).to(tl.float32)
    after = tl.maximum(before, sink) + tl.log(1 + tl.exp(-tl.abs(before - sink)))
    tl.store(out, values * tl.exp(before - after)[:, None], inside[:, None])
    tl.debug_barrier()  # Several warps may read the same LSE, and one overwrites it.
    tl.store(lse, after, inside)


@triton.jit
def _sink_gradient(  # type: ignore[no-untyped-def]
    partials, out, dout, lse, sinks, tokens, heads, out_b, out_s, out_h, dout_b, dout_s, dout_h, lse_b, lse_h, lse_s,
    DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    batch, rows, head, inside = _tile(tokens, heads, ROWS)
    out += batch * out_b + rows[:, None] * out_s + head * out_h + tl.arange(0, DIM)
    dout += batch * dout_b + rows[:, None] * dout_s + head * dout_h + tl.arange(0, DIM)
    products = tl.load(out, inside[:, None], 0.0).to(tl.float32) * tl.load(dout, inside[:, None], 0.0).to(tl.float32)
    total = tl.load(lse + batch * lse_b + head * lse_h + rows * lse_s, inside, float("inf"))
    weights = tl.exp(tl.load(sinks + head).to(tl.float32) - total)
    tl.store(partials + batch * tl.num_programs(0) + tl.program_id(0), -tl.sum(weights * tl.sum(products, 1)))


def _grid(out: Tensor) -> tuple[int, int]:
    batch, tokens, heads, _ = out.shape
    return (tokens + ROWS - 1) // ROWS * heads, batch


def fold(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    _, tokens, heads, dim = out.shape
    _fold[_grid(out)](out, lse, sinks, tokens, heads, *out.stride()[:3], *lse.stride(), dim, ROWS)


def sink_gradient(out: Tensor, dout: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    _, tokens, heads, dim = out.shape
    grid, strides = _grid(out), (*out.stride()[:3], *dout.stride()[:3], *lse.stride())
    partials = torch.empty(grid[0] * grid[1], dtype=torch.float32, device=out.device)
    _sink_gradient[grid](partials, out, dout, lse, sinks, tokens, heads, *strides, dim, ROWS)
    return partials.view(-1, heads).sum(0)
