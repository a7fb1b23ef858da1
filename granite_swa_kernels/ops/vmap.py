"""Runs all of `vmap`'s samples in one call, as more sequences or as more heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import axes
from .op import Op, library

Results = tuple[Tensor, ...]


def register(op: Op, results: tuple[str, ...], check: Callable[[Any], Any]) -> None:
    """Each result is laid out as the argument that `results` names. `check` takes one sample's record."""

    def rule(info: Any, dims: tuple[int | None, ...], *values: Any) -> tuple[Results, tuple[int, ...]]:
        a, samples = op.record(*values), info.batch_size
        mapped = {
            name: x.movedim(dim, 0) for name, x, dim in zip(a._fields, values, dims, strict=False) if dim is not None
        }
        one = a._replace(**{name: x.new_empty(()).expand(x.shape[1:]) for name, x in mapped.items()})
        shapes = [x.shape for x in check(one)]
        if (way := _way(one, mapped, results)) is None:
            each = [op.overload(*a._replace(**{name: x[i] for name, x in mapped.items()})) for i in range(samples)]
            return tuple(map(torch.stack, zip(*each, strict=True))), (0,) * len(results)
        folded = {
            name: _folded(name, mapped[name] if name in mapped else x.expand(samples, *x.shape), one.q.shape[0], way)
            for name, x in axes.tensors(one).items()
            if getattr(axes.of(name, x.ndim), way) is not None
        }
        found = op.overload(*a._replace(**folded))
        at = [getattr(axes.of(name, len(shape)), way) or 0 for name, shape in zip(results, shapes, strict=True)]
        unfolded = (x.unflatten(axis, (samples, shape[axis])) for x, shape, axis in zip(found, shapes, at, strict=True))
        return tuple(unfolded), tuple(at)

    torch.library.register_vmap(op.overload, rule, lib=library)


def _way(one: Any, mapped: dict[str, Tensor], results: tuple[str, ...]) -> str | None:
    """The kind of axis that every mapped tensor and every result has. More sequences seldom take a copy."""
    if getattr(one, "dropout_p", 0):  # its mask goes by sequence and head, which the two passes might fold differently
        return None
    given = axes.tensors(one)
    own = [axes.of(name, given[name].ndim) for name in ("q", *mapped, *results) if name in given]
    return next((way for way in axes.Axes._fields if all(getattr(x, way) is not None for x in own)), None)


def _folded(name: str, x: Tensor, batch: int, way: str) -> Tensor:
    """`x` has the samples on its first axis. One offset or one table may stand for all of a sample's sequences."""
    if way == "batch":
        x = x[:, None] if x.ndim == 1 else x
        return x.expand(-1, batch, *x.shape[2:]).flatten(0, 1)
    axis = axes.of(name, x.ndim - 1).head or 0
    return x.movedim(0, axis).flatten(axis, axis + 1)
