"""A full layer, in one step for each rank. Step 0 is the rank's own keys, and the sink.

In step `s` a rank reads from the rank `s` before it, and is read by the rank `s` after it. Keys go straight from their
owner, so only those that the reader sees travel. Each step's messages are posted before the step before it computes.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends.eager.merging import merge_into
from ..ops import attention as ops
from .call import Call
from .exchange import Pair, Route, Routes, add_returned, at, fetch, give_back
from .sharding import Sharding, cu_seqlens_on


class Step(NamedTuple):
    routes: Routes
    rows: list[range]  # for each needed route, the queries that see its keys; each sees them all


def full_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call) -> Tensor:
    seed = torch.randint(2**62, (), device=q.device) if call.dropout_p else None
    out: Tensor = _Full.apply(q, k, v, sinks, seed, call.key_mask, call._replace(key_mask=None))
    return out


@functools.lru_cache(maxsize=16)
def full_steps(sharding: Sharding, rank: int) -> list[Step]:
    """The steps after the first."""
    ranks, steps = len(sharding.chunks), []
    for distance in range(1, ranks):
        owner, reader = (rank - distance) % ranks, (rank + distance) % ranks
        needed, owed = _blocks(sharding, rank, owner), _blocks(sharding, reader, rank)
        routes = Routes([Route(owner, keys) for _, keys in needed], [Route(reader, keys) for _, keys in owed])
        steps.append(Step(routes, [rows for rows, _ in needed]))
    return steps


def _blocks(sharding: Sharding, reader: int, owner: int) -> list[tuple[range, range]]:
    """`(rows, keys)`. Only the last document of a run goes on past it, so no block needs a mask."""
    blocks: list[tuple[range, range]] = []
    for chunk in sharding.chunks[owner]:
        document = sharding.document(chunk[-1])
        if rows := sharding.held(reader, chunk.stop, document.stop):
            keys = sharding.held(owner, max(chunk.start, document.start), chunk.stop)
            if blocks and blocks[-1][0] == rows:
                keys = range(blocks.pop()[1].start, keys.stop)
            blocks.append((rows, keys))
    return blocks


@functools.lru_cache(maxsize=16)
def _own_borders(sharding: Sharding, rank: int) -> list[int]:
    """`cu_seqlens` of a shard's own tokens."""
    return list(dict.fromkeys(sharding.held(rank, 0, border).stop for border in sharding.borders))


class _Pass:
    """The ops' arguments for each block. Both passes take the blocks in one order, so they draw the same dropout."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, key_mask: Tensor | None, call: Call):
        self.q, self.kv, self.seed, self.key_mask, self.call = q, (k, v), seed, key_mask, call
        self.rank = call.group.rank()
        self.steps = full_steps(call.sharding, self.rank)
        self.coming = [fetch(call.group, self.kv, step.routes) for step in self.steps[:1]]
        self.borders = _own_borders(call.sharding, self.rank)
        self.packed = len(self.borders) > 2

    def for_own(self, *tensors: Tensor) -> list[Tensor]:
        """Packed input has no batch dimension."""
        return [x[0] if self.packed else x for x in tensors]

    def own(self, sinks: Tensor | None) -> tuple[Any, ...]:
        cu = cu_seqlens_on(self.q.device, self.borders) if self.packed else None
        qkv = self.for_own(self.q, *self.kv)
        return *qkv, sinks, self._mask(self.rank), None, cu, cu, self.seed, None, None, 0, *self.call.options

    def others(self) -> Iterator[tuple[Routes, list[tuple[range, tuple[Any, ...]]]]]:
        for index, step in enumerate(self.steps):
            parts = self.coming.pop().wait()
            self.coming = [fetch(self.call.group, self.kv, x.routes) for x in self.steps[index + 1 : index + 2]]
            blocks = zip(step.rows, step.routes.needed, parts, strict=True)
            yield step.routes, [(rows, self._other(rows, route, kv)) for rows, route, kv in blocks]

    def _other(self, rows: range, route: Route, kv: Pair) -> tuple[Any, ...]:
        mask = self._mask(route.peer)
        mask = None if mask is None else at(mask, route.keys)
        self.seed = None if self.seed is None else self.seed + 1
        return at(self.q, rows), *kv, None, mask, None, None, None, self.seed, None, None, None, *self.call.options

    def _mask(self, rank: int) -> Tensor | None:
        return None if self.key_mask is None else self.call.sharding.select(self.key_mask, rank)


class _Full(torch.autograd.Function):
    """It keeps only the rank's own tensors. The backward pass fetches the other keys again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        seed: Tensor | None,
        key_mask: Tensor | None,
        call: Call,
    ) -> Tensor:
        work = _Pass(q, k, v, seed, key_mask, call)
        attend = functools.partial(ops.attention, training=ctx.needs_input_grad[0])
        out, lse = attend(*work.own(sinks))
        if work.packed:
            out, lse = out[None], lse[None]
        out = out.to(lse.dtype)
        for _, blocks in work.others():
            for rows, arguments in blocks:
                merge_into(at(out, rows), at(lse, rows, 2), *attend(*arguments))
        result: Tensor = out.to(q.dtype)
        ctx.save_for_backward(result, lse, sinks, q, k, v, seed, key_mask)
        ctx.call = call
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, sinks, q, k, v, seed, key_mask = ctx.saved_tensors
        work = _Pass(q, k, v, seed, key_mask, ctx.call)
        *totals, dsinks = ops.attention_backward(*work.for_own(out, lse, dout), None, *work.own(sinks))
        totals = [total.view(x.shape).to(lse.dtype) for total, x in zip(totals, (q, k, v), strict=True)]
        returning = None
        for routes, blocks in work.others():
            grads = []
            for rows, arguments in blocks:
                results = at(out, rows), at(lse, rows, 2), at(dout, rows)
                dq, dk, dv, _ = ops.attention_backward(*results, None, *arguments)
                at(totals[0], rows).add_(dq)
                grads.append((dk, dv))
                del dq  # before the next one is made
            if returning:
                add_returned(totals[1:], *returning)
            returning = give_back(ctx.call.group, (k, v), grads, routes), routes
        if returning:
            add_returned(totals[1:], *returning)
        return *(total.to(q.dtype) for total in totals), None if sinks is None else dsinks, None, None, None
