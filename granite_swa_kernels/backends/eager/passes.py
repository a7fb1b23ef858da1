"""The forward and backward pass. A block holds whole rows of scores, so its softmax needs no rescaling.

Inside a block, tensors are `[batch, Hkv, rows * group, ...]`: the query heads that share a key head are rows of one
matrix product. Sums are in float32, or float64 for float64 inputs.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..problem import UNBOUNDED, Gradients, Problem
from . import fused, fused_packed
from .blocks import Band, Block, Span, spans
from .masks import bias, cleared

_LOG2_E = math.log2(math.e)
# Such a CPU multiplies bfloat16 matrices several times faster than float32 ones. Any other is far slower at them.
_CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if (whole := fused.as_one_block(problem)) is not None:
        return fused.forward(problem, whole, out, lse)
    if (lengths := fused_packed.short_lengths(problem)) is not None:
        return fused_packed.forward(problem, lengths, out, lse)
    narrow = _is_narrow(problem) and lse.dtype != torch.float64
    work = _Work(problem, lse.dtype, problem.q.dtype if narrow else lse.dtype, narrow)
    out, lse = work.by_group(out), work.by_group(lse.mT.unsqueeze(-1))
    out.zero_()
    lse[...] = -math.inf if work.sinks is None else work.sinks
    limits = torch.finfo(lse.dtype)
    for span in spans(problem):
        k, v = work.keys_and_values(span)
        span_q, span_out, span_lse = (_take(x, span.batch, span.row_index) for x in (work.q, out, lse))
        for block in span.blocks:
            keys = _within(span, block)
            scores = work.apply_mask(work.scores(work.rows(span_q, block), k[:, :, keys]), span, block)
            block_out, block_lse = span_out[:, :, block.rows], span_lse[:, :, block.rows]
            row_max = scores.amax(-1).view_as(block_lse)
            # The sink is one more score. Folding it in afterwards would round the LSE twice, and dq would show that.
            if work.sinks is not None:
                row_max.clamp_(min=work.sinks)
            weights = _exp_(scores.sub_(row_max.clamp_(limits.min, limits.max).flatten(2, 3)))
            row_sum = weights.sum(-1).view_as(block_lse)
            if problem.dropout_p:
                weights *= work.dropout(weights)
            if work.sinks is not None:
                row_sum += (work.sinks - row_max).exp_()
            torch.add(row_max, row_sum.log(), out=block_lse)
            # The sum is at least 1 unless the row sees nothing, and then its weights are all 0.
            row_sum.clamp_(min=1)
            if narrow:  # Dividing first spares the output a second rounding.
                weights = weights.div_(row_sum.flatten(2, 3)).to(v.dtype)
                block_out.copy_((weights @ v[:, :, keys]).view(block_out.shape))
            else:
                torch.div((weights @ v[:, :, keys]).view(block_out.shape), row_sum, out=block_out)
        _put_back(span.row_index, (out, span_out), (lse, span_lse))


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    # The fused kernel takes delta from the rounded `out`, which is too rough for a window of a few keys.
    whole, lengths = fused.as_one_block(problem), fused_packed.short_lengths(problem)
    if whole is not None and dlse is None and problem.width >= problem.k.shape[-3]:
        return fused.backward(problem, whole, out, lse, dout, grads)
    if lengths is not None and dlse is None and problem.width >= max(lengths.keys):
        return fused_packed.backward(problem, lengths, out, lse, dout, grads)
    narrow = whole is None and lengths is None and _is_narrow(problem)  # the forward pass's scores
    work = _Work(problem, lse.dtype, lse.dtype, narrow)
    lse = work.by_group(lse.mT.unsqueeze(-1))
    lse = lse.masked_fill(lse.isneginf(), math.inf)  # Every weight of such a row is then 0.
    out, dout, dq = map(work.by_group, (out, dout, grads.dq))
    dk, dv = work.by_head(grads.dk), work.by_head(grads.dv)
    for gradient in (dq, dk, dv):
        gradient.zero_()
    # What the softmax subtracts from the gradient of each weight in a row, the sink's included.
    delta = torch.zeros_like(lse)
    if dlse is not None:
        delta -= work.by_group(dlse.mT.unsqueeze(-1))
    from_out = problem.left == UNBOUNDED  # k and v may then be a part of the keys

    for span in spans(problem):
        k, v = work.keys_and_values(span)
        span_dk, span_dv = k.new_zeros(k.shape), v.new_zeros(v.shape)
        *inputs, span_out, span_delta, span_dq = (
            _take(x, span.batch, span.row_index) for x in (work.q, dout, lse, out, delta, dq)
        )
        for block in span.blocks:
            keys = _within(span, block)
            q, block_dout, block_lse = (work.rows(x, block) for x in inputs)
            scores = work.scores(q, k[:, :, keys])
            slope = None if problem.softcap is None else 1 - (scores / problem.softcap).square_()
            weights = _exp_(work.apply_mask(scores, span, block).sub_(block_lse))
            kept = weights * work.dropout(weights) if problem.dropout_p else weights
            dscores = (block_dout @ v[:, :, keys].mT).mul_(kept)
            block_delta = span_delta[:, :, block.rows]
            terms = block_dout * work.rows(span_out, block) if from_out else dscores
            block_delta += terms.sum(-1, keepdim=True).view(block_delta.shape)
            dscores.addcmul_(weights, block_delta.flatten(2, 3), value=-1)
            if slope is not None:
                dscores *= slope
            block_dq = span_dq[:, :, block.rows]
            torch.mul((dscores @ k[:, :, keys]).view(block_dq.shape), problem.scale, out=block_dq)
            span_dk[:, :, keys].add_(dscores.mT @ q, alpha=problem.scale)
            span_dv[:, :, keys].add_(kept.mT @ block_dout)
        _put_back(span.row_index, (delta, span_delta), (dq, span_dq))
        if span.key_index is None:
            dk[span.batch, :, span.keys], dv[span.batch, :, span.keys] = span_dk, span_dv
        else:
            _put_back(span.key_index[:, span.keys], (dk, span_dk), (dv, span_dv))

    if work.sinks is not None:
        grads.dsinks.copy_((work.sinks - lse).exp_().mul_(delta).sum((0, 2)).neg_().flatten())


class _Work:
    """What both passes do to a block. They visit the blocks in the same order, so they draw the same dropout mask."""

    def __init__(self, problem: Problem, dtype: torch.dtype, operands: torch.dtype, narrow: bool) -> None:
        self.problem, self.dtype, self.operands, self.narrow = problem, dtype, operands, narrow
        self.q, self.k, self.v = self.by_group(problem.q), self.by_head(problem.k), self.by_head(problem.v)
        self.sinks = None if problem.sinks is None else problem.sinks.to(dtype).reshape(-1, 1, problem.group, 1)
        mask = problem.key_mask
        self.hidden = None if mask is None or (mask.is_cpu and mask.all()) else ~mask
        self.generator = None
        if problem.seed is not None:
            self.generator = torch.Generator(problem.q.device).manual_seed(int(problem.seed))

    @functools.cached_property
    def bias(self) -> Callable[[Band], Tensor]:
        return functools.lru_cache(maxsize=4)(functools.partial(bias, dtype=self.dtype, device=self.q.device))

    def by_head(self, x: Tensor) -> Tensor:
        """A view `[batch, heads, tokens, dim]` of a tensor laid out as k is."""
        return (x[None] if self.problem.packed else x).transpose(1, 2)

    def by_group(self, x: Tensor) -> Tensor:
        """A view `[batch, Hkv, tokens, group, dim]` of a tensor laid out as q is."""
        return self.by_head(torch.unflatten(x, -2, (-1, self.problem.group)))

    def rows(self, x: Tensor, block: Block) -> Tensor:
        return x[:, :, block.rows].to(self.operands, memory_format=torch.contiguous_format).flatten(2, 3)

    def keys_and_values(self, span: Span) -> list[Tensor]:
        found = []
        for x in (self.k, self.v):
            x = _take(x, span.batch, span.key_index)[:, :, span.keys].to(dtype=self.operands)
            if len(span.blocks) > 1:
                x = x.contiguous()
            found.append(x if self.hidden is None else cleared(x, self.hidden[span.batch, span.keys]))
        return found

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        scale, softcap = self.problem.scale, self.problem.softcap
        alpha = scale if softcap is None else scale / softcap
        a, b = q.flatten(0, 1), k.flatten(0, 1).mT
        if self.narrow:  # A second product finds what rounding took from the first.
            a, b = a.bfloat16(), b.bfloat16()
            rounded = torch.bmm(a, b)
            scores = rounded.to(self.dtype).add_(rounded.baddbmm_(a, b, beta=-1)).mul_(alpha)
        else:
            scores = torch.bmm(a * alpha, b)  # rounded as in `fused`, whose LSE the backward pass may be given
        scores = scores.view(*q.shape[:-1], -1)
        return scores if softcap is None else scores.tanh_().mul_(softcap)

    def apply_mask(self, scores: Tensor, span: Span, block: Block) -> Tensor:
        """Sets the scores of hidden keys to -inf, in place."""
        rows, keys, low, high = band = block.band
        if low == 1 - rows:  # Every row sees the keys up to `high`: only the rest need a mask.
            band = Band(rows, keys - high - 1, -rows, -1)
        if band.keys:
            edge = self.bias(band)
            scores.unflatten(2, (len(edge), -1))[..., -edge.shape[-1] :].add_(edge)
        if self.hidden is not None:
            scores += torch.where(self.hidden[span.batch, None, None, block.keys], -math.inf, 0)
        return scores

    def dropout(self, weights: Tensor) -> Tensor:
        """The next block's factors: 0 where a weight is dropped."""
        kept = 1 - self.problem.dropout_p
        return torch.empty_like(weights).bernoulli_(kept, generator=self.generator).div_(kept)


def _is_narrow(problem: Problem) -> bool:
    return _CPU_HAS_BF16 and problem.q.is_cpu and problem.q.dtype == problem.k.dtype == torch.bfloat16


def _take(x: Tensor, batch: slice, index: Tensor | None) -> Tensor:
    """A span's part of `[batch, Hkv, tokens, ...]`: a view, or a copy if it is gathered."""
    if index is None:
        return x[batch]
    return torch.unflatten(x[0].transpose(0, 1).index_select(0, index.flatten()), 0, index.shape).transpose(1, 2)


def _put_back(index: Tensor | None, *pairs: tuple[Tensor, Tensor]) -> None:
    if index is not None:
        for x, part in pairs:
            x[0].transpose(0, 1).index_copy_(0, index.flatten(), part.transpose(1, 2).flatten(0, 1).to(x.dtype))


def _within(span: Span, block: Block) -> slice:
    return slice(block.keys.start - span.keys.start, block.keys.stop - span.keys.start)


def _exp_(x: Tensor) -> Tensor:
    """In place. On a CPU `exp` is many times slower than `exp2` on the -inf of hidden scores."""
    return x.mul_(_LOG2_E).exp2_()
