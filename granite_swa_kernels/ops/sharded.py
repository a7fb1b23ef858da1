"""Runs an op on DTensors. Each rank takes its own sequences and heads, so these shardings need no communication.

The ranks' calls are plain ones, which go straight to their plans. Importing DTensor takes several times as long as
importing this package, so this module is imported only when a call has one.

A rule for torch's `register_sharding` would need that import first. It also speaks of one axis of the mesh at a time,
so it cannot say that all of them together must leave each rank whole groups of heads, nor give each its own seed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from . import axes


def call(local: Callable[[Any], Any], a: Any, results: tuple[str, ...], op: Any) -> Any:
    """Each result is laid out as the argument that `results` names. A plain tensor is whole on every rank."""
    mesh, ways, shards = a.q.device_mesh, _ways(a), {}
    whole = a._replace(**{name: _like(x) for name, x in axes.tensors(a).items()})
    expected = op(*whole)  # checks the whole call, so that all ranks raise alike
    for name, x in axes.tensors(a).items():
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        placements = _placements(name, x, ways, a.q.shape[0])
        gradient = [Partial() if way and p.is_replicate() else p for way, p in zip(ways, placements, strict=True)]
        shards[name] = x.redistribute(mesh, placements).to_local(grad_placements=gradient)
    if "seed" in shards:  # ranks that hold different shards must draw different masks
        for axis, way in enumerate(ways):
            if way:
                shards["seed"] = shards["seed"] ^ (mesh.get_local_rank(axis) << 16 * axis)
    return tuple(
        DTensor.from_local(
            x,
            mesh,
            _placements(name, like, ways, a.q.shape[0]),
            run_check=False,
            shape=like.shape,
            stride=like.stride(),
        )
        for name, x, like in zip(results, local(a._replace(**shards)), expected, strict=True)
    )


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _ways(a: Any) -> list[str | None]:
    """For each axis of the mesh, q's kind of axis that stays sharded. Any other sharding is gathered."""
    ways: list[str | None] = []
    q, key_heads = a.q, a.k.shape[-2]
    for index, placement in enumerate(q.placements):
        size = q.device_mesh.size(index)
        own, axis = axes.of("q", q.ndim), placement.dim if type(placement) is Shard else -1
        if axis == own.head and not key_heads % size:  # each rank gets whole groups
            ways.append("head")
            key_heads //= size
        else:
            ways.append("batch" if axis == own.batch else None)
    return ways


def _placements(name: str, x: Tensor, ways: list[str | None], batch: int) -> list[Placement]:
    own = axes.of(name, x.ndim)
    at: dict[str | None, int | None] = {
        "head": own.head,
        "batch": own.batch if x.ndim and x.shape[0] == batch else None,
    }
    return [Replicate() if axis is None else Shard(axis) for axis in (at.get(way) for way in ways)]
