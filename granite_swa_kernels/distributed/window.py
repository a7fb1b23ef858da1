"""A window layer. Each run of tokens is extended by the keys before it, so its rows are whole and nothing is merged."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops.arguments import Attention
from ..ops.attention import attend
from .call import Call
from .exchange import Route, Routes, add_returned, at, fetch, give_back
from .sharding import Sharding, cu_seqlens_on


def window_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, left: int, call: Call) -> Tensor:
    sharding, rank = call.sharding, call.group.rank()
    chunks = sharding.chunks[rank] or (range(0),)
    seen = [_seen(sharding, chunk, left) for chunk in chunks]
    k, v = _Extend.apply(k, v, call.group, window_routes(sharding, rank, left))
    outs = []
    for chunk, keys, *qkv in zip(chunks, seen, _split(q, chunks), _split(k, seen), _split(v, seen), strict=True):
        mask = None if call.key_mask is None else at(call.key_mask, keys)
        cu_q = cu_k = None
        if inner := sharding.borders_inside(chunk):
            qkv = [x.squeeze(0) for x in qkv]
            cu_q, cu_k = (
                cu_seqlens_on(q.device, [border - run.start for border in (run.start, *inner, run.stop)])
                for run in (chunk, keys)
            )
        options = None, None, left, 0, *call.options
        out = attend(Attention(qkv[0], qkv[1], qkv[2], sinks, mask, None, cu_q, cu_k, *options))[0]
        outs.append(out[None] if inner else out)
    return torch.cat(outs, 1) if len(outs) > 1 else outs[0]


@functools.lru_cache(maxsize=16)
def window_routes(sharding: Sharding, rank: int, left: int) -> Routes:
    """`needed` lists, in the sequence's order, all the keys that each of this rank's runs sees, its own included."""
    owners = sorted((run.start, run.stop, owner) for owner, runs in enumerate(sharding.chunks) for run in runs)
    routes = Routes([], [])
    for reader, chunks in enumerate(sharding.chunks):
        for keys in (_seen(sharding, chunk, left) for chunk in chunks):
            for start, stop, owner in owners:
                if rank in (reader, owner) and start < keys.stop and keys.start < stop:
                    held = sharding.held(owner, max(start, keys.start), min(stop, keys.stop))
                    if reader == rank:
                        routes.needed.append(Route(owner, held))
                    if owner == rank:
                        routes.owed.append(Route(reader, held))
    return routes


def _seen(sharding: Sharding, chunk: range, left: int) -> range:
    return range(max(chunk.start - left, sharding.document(chunk.start).start), chunk.stop) if chunk else chunk


def _split(x: Tensor, runs: Sequence[range]) -> tuple[Tensor, ...]:
    """The backward of `split` copies, even for one part."""
    parts: tuple[Tensor, ...] = x.split([len(run) for run in runs], 1) if len(runs) > 1 else (x,)
    return parts


class _Extend(torch.autograd.Function):
    """Its results hold the rank's own keys too. That puts it in the backward pass of a rank that only sends."""

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, group: dist.ProcessGroup, routes: Routes) -> tuple[Tensor, ...]:
        ctx.group, ctx.routes, ctx.shapes = group, routes, (k.shape, v.shape)
        parts = fetch(group, (k, v), routes).wait() or [(k, v)]
        return tuple(torch.cat(pieces, 1) for pieces in zip(*parts, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        lengths = [len(route.keys) for route in ctx.routes.needed]
        parts = list(zip(dk.split(lengths, 1), dv.split(lengths, 1), strict=True)) if lengths else []
        returned = give_back(ctx.group, (dk, dv), parts, ctx.routes)
        totals = [dk.new_zeros(shape, dtype=torch.promote_types(dk.dtype, torch.float32)) for shape in ctx.shapes]
        add_returned(totals, returned, ctx.routes)
        return *(total.to(dk.dtype) for total in totals), None, None
