"""One query, or a short sequence, on a CPU. There the general pass spends most of its time calling ops, so torch's
fused kernel runs the problem as one block, with the head group among its rows.

It runs in at least float32: in 16 bits it would take a rough exponential.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Gradients, Problem
from .blocks import Band
from .masks import bias, cleared, keeping_nan
from .sinks import sink_gradient

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# Past these, the general pass is faster: it skips hidden scores, keeps its copies small, and need not widen k and v.
_MOST_SCORES = 2**17  # of one key head
_MOST_QUERIES = 256  # of the whole batch
_MOST_16_BIT_KEYS = 256
_MOST_COPIED = 2**22  # elements of k, which hiding some keys may copy


class Whole(NamedTuple):
    """A problem as one block, in which every row sees a key."""

    keys: slice
    band: Band
    hidden: Tensor | None  # [batch, keys]; only for one query


def kernel_takes(problem: Problem) -> bool:
    q, k, v = problem[:3]
    if not q.is_cpu or not q.numel() or problem.dropout_p or problem.softcap is not None:
        return False
    return k.dtype == q.dtype and v.shape == k.shape and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1


def as_one_block(problem: Problem) -> Whole | None:
    """None if this pass does not apply."""
    q, k = problem.q, problem.k
    if problem.packed or problem.q_offsets is not None or not kernel_takes(problem):
        return None
    rows, slots = q.shape[1], k.shape[1]
    low, high = problem.q_offset - problem.left, problem.q_offset + problem.right
    keys = slice(max(low, 0), min(high + rows, slots))
    count = keys.stop - keys.start
    if count < 1 or high < 0 or low + rows > slots:
        return None
    if q.shape[0] * rows > _MOST_QUERIES or (rows > 1 and rows * problem.group * count > _MOST_SCORES):
        return None
    if q.itemsize == 2 and count > _MOST_16_BIT_KEYS:
        return None
    hidden = None
    if problem.key_mask is not None and not (shown := problem.key_mask[:, keys]).all():
        if rows > 1 or k[:, keys].numel() > _MOST_COPIED or not shown.any(1).all():
            return None
        hidden = ~shown
    band = Band(rows, count, max(low - keys.start, 1 - rows), min(high - keys.start, count - 1))
    return Whole(keys, band, hidden)


def forward(problem: Problem, block: Whole, out: Tensor, lse: Tensor) -> None:
    plain, plain_lse = flash(*_inputs(problem, block, lse.dtype), **_options(problem, block, lse.dtype))
    out, lse = _by_group(problem, out), torch.unflatten(lse, 1, (-1, problem.group))
    write_results(problem, plain.view_as(out), plain_lse.view_as(lse), out, lse)


def write_results(problem: Problem, plain: Tensor, plain_lse: Tensor, out: Tensor, lse: Tensor) -> None:
    """From the kernel's, which lack the sinks. The LSEs end in `[Hkv, group, tokens]`, the others in that and dim."""
    if problem.sinks is None:
        out.copy_(plain)
        lse.copy_(plain_lse)
    else:
        sinks = problem.sinks.to(dtype=lse.dtype).view(-1, problem.group, 1)
        torch.logaddexp(plain_lse, sinks, out=lse)
        torch.mul(plain, plain_lse.sub_(sinks).sigmoid_().unsqueeze(-1), out=out)


def backward(problem: Problem, block: Whole, out: Tensor, lse: Tensor, dout: Tensor, grads: Gradients) -> None:
    """Given an `out` and an LSE that include the sink, the kernel's gradients do too."""
    out_rows, dout_rows = _rows(problem, out, lse.dtype), _rows(problem, dout, lse.dtype)
    inputs = *_inputs(problem, block, lse.dtype), out_rows, lse.reshape(out_rows.shape[:3])
    dq, dk, dv = flash_backward(dout_rows, *inputs, 0.0, False, **_options(problem, block, lse.dtype))
    torch.mul(dq.unflatten(2, (problem.group, -1)), problem.scale, out=_by_group(problem, grads.dq))
    for gradient, seen in ((grads.dk, dk), (grads.dv, dv)):
        gradient.zero_()[:, block.keys] = seen.transpose(1, 2)
    if problem.sinks is not None:
        sink_gradient(out, lse, dout, problem.sinks, grads.dsinks)


def _by_group(problem: Problem, x: Tensor) -> Tensor:
    """A view `[batch, Hkv, group, tokens, dim]` of a tensor laid out as q is."""
    return torch.unflatten(x, 2, (-1, problem.group)).permute(0, 2, 3, 1, 4)


def _rows(problem: Problem, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`[batch, Hkv, group * tokens, dim]`."""
    batch, _, _, dim = x.shape
    return x.transpose(1, 2).contiguous().to(dtype=dtype).view(batch, problem.k.shape[2], -1, dim)


def _inputs(problem: Problem, block: Whole, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """q is scaled here. The kernel would round the scores differently in its two passes."""
    k, v = problem.k, problem.v
    if block.band.keys < k.shape[1]:
        k, v = k[:, block.keys], v[:, block.keys]
    k, v = k.transpose(1, 2).to(dtype=dtype), v.transpose(1, 2).to(dtype=dtype)
    if block.hidden is not None:
        k, v = cleared(k, block.hidden), cleared(v, block.hidden)
    return _rows(problem, problem.q, dtype) * problem.scale, k, v


def _options(problem: Problem, block: Whole, dtype: torch.dtype) -> dict[str, object]:
    mask = keeping_nan(block.band.keys, dtype) if block.band.rows == 1 else _mask(block.band, problem.group, dtype)
    if block.hidden is not None:
        mask = torch.where(block.hidden[:, None, None], -math.inf, 0).to(dtype)
    return {"scale": 1.0, "attn_mask": mask}


@functools.lru_cache(maxsize=4)  # a model's layers share theirs
def _mask(band: Band, group: int, dtype: torch.dtype) -> Tensor:
    return bias(band, dtype, torch.device("cpu"))[:, 0].repeat(group, 1)
