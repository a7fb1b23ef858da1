"""The axes along which attention's work is independent: sequences of a dense batch, and heads."""

from typing import Any, NamedTuple

from torch import Tensor


class Axes(NamedTuple):
    """None where a tensor has no such axis, so that all sequences or all heads share it."""

    batch: int | None
    head: int | None


_ROWS, _LSE = ("q", "k", "v", "out", "dout"), ("lse", "dlse")


def of(name: str, ndim: int) -> Axes:
    """Of the ops' argument or result with this name."""
    if name in _ROWS:
        return Axes(0 if ndim == 4 else None, ndim - 2)
    if name in _LSE:
        return Axes(0 if ndim == 3 else None, ndim - 2)
    if name == "sinks":
        return Axes(None, 0)
    return Axes(0 if name in ("key_mask", "q_offsets", "cos", "sin") else None, None)


def tensors(arguments: Any) -> dict[str, Tensor]:
    return {name: x for name, x in zip(arguments._fields, arguments, strict=True) if isinstance(x, Tensor)}
