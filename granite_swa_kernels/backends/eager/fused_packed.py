"""A few short packed sequences on a CPU, each in one call of the kernel that `fused` runs.

Tensors are `[1, Hkv, tokens * group, ...]` here, so that a sequence's rows lie side by side.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Gradients, Problem
from .blocks import Band
from .fused import flash, flash_backward, kernel_takes, write_results
from .masks import bias
from .sinks import sink_gradient

# Past these, the general pass is faster: it skips hidden scores, keeps its copies small, and batches equal sequences.
_LONGEST, _LONGEST_MEAN = 128, 32
_MOST_TOKENS = 1024
_MOST_OF_A_SHAPE = 4  # on average


class Lengths(NamedTuple):
    """Of the sequences that are not empty."""

    rows: Sequence[int]
    keys: Sequence[int]


def short_lengths(problem: Problem) -> Lengths | None:
    """None if this pass does not apply. Where it does, every row sees a key and every key is seen."""
    cu_q, cu_k, totals = problem.cu_seqlens_q, problem.cu_seqlens_k, (problem.q.shape[0], problem.k.shape[0])
    if cu_q is None or cu_k is None or max(totals) > _MOST_TOKENS or not kernel_takes(problem):
        return None
    edges = list(zip(cu_q.tolist(), cu_k.tolist(), strict=True))
    if edges[0] != (0, 0) or edges[-1] != totals:
        return None
    shapes = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(edges) if a != b]
    if not all(0 < rows <= keys <= min(rows + problem.left, _LONGEST) for rows, keys in shapes):
        return None
    if not totals[1] / _LONGEST_MEAN <= len(shapes) <= _MOST_OF_A_SHAPE * len(set(shapes)):
        return None
    return Lengths(*zip(*shapes, strict=True))


def forward(problem: Problem, lengths: Lengths, out: Tensor, lse: Tensor) -> None:
    parts = (flash(*inputs, attn_mask=mask, scale=1.0) for mask, *inputs in _sequences(problem, lengths, lse.dtype))
    plain, plain_lse = (_by_group(problem, x) for x in _joined(parts))
    write_results(problem, plain, plain_lse, _heads_first(problem, out), _heads_first(problem, lse.T))


def backward(problem: Problem, lengths: Lengths, out: Tensor, lse: Tensor, dout: Tensor, grads: Gradients) -> None:
    """Given an `out` and an LSE that include the sink, the kernel's gradients do too."""
    rows = (_rows(problem, x, lse.dtype) for x in (dout, out, lse.T))
    dq, dk, dv = _joined(
        flash_backward(own_dout, q, k, v, own_out, own_lse, 0.0, False, attn_mask=mask, scale=1.0)
        for mask, q, k, v, own_dout, own_out, own_lse in _sequences(problem, lengths, lse.dtype, *rows)
    )
    torch.mul(_by_group(problem, dq), problem.scale, out=_heads_first(problem, grads.dq))
    grads.dk.copy_(dk[0].transpose(0, 1))
    grads.dv.copy_(dv[0].transpose(0, 1))
    if problem.sinks is not None:
        sink_gradient(out, lse, dout, problem.sinks, grads.dsinks)


def _sequences(problem: Problem, lengths: Lengths, dtype: torch.dtype, *more: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each one's mask, scaled q, k, v and rows of `more`."""
    rows = [count * problem.group for count in lengths.rows]
    q, *others = (x.split_with_sizes(rows, 2) for x in (_rows(problem, problem.q, dtype) * problem.scale, *more))
    k, v = (x[None].transpose(1, 2).to(dtype=dtype).split_with_sizes(lengths.keys, 2) for x in (problem.k, problem.v))
    mask = _mask(problem.left, problem.right, problem.group, dtype)
    return zip((mask[-n:, -m:] for n, m in zip(rows, lengths.keys, strict=True)), q, k, v, *others, strict=True)


@functools.lru_cache(maxsize=4)  # a model's layers share theirs
def _mask(left: int, right: int, group: int, dtype: torch.dtype) -> Tensor:
    """Of the longest sequence. Any other's is its bottom right corner."""
    return bias(Band(_LONGEST, _LONGEST, -left, right), dtype, torch.device("cpu"))[:, 0].repeat_interleave(group, 0)


def _joined(parts: Iterator[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(results, 2) for results in zip(*parts, strict=True)]


def _heads_first(problem: Problem, x: Tensor) -> Tensor:
    """A view `[Hkv, group, tokens, ...]` of `[tokens, Hq, ...]`."""
    return torch.unflatten(x, 1, (-1, problem.group)).movedim(0, 2)


def _by_group(problem: Problem, rows: Tensor) -> Tensor:
    """The same view of the kernel's rows."""
    return torch.unflatten(rows[0], 1, (-1, problem.group)).transpose(1, 2)


def _rows(problem: Problem, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel's rows of `[tokens, Hq, ...]`."""
    return _heads_first(problem, x).transpose(1, 2).contiguous().to(dtype=dtype).flatten(1, 2)[None]
