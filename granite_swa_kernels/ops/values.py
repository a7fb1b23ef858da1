"""Checks and converts Python values to the types that the ops' schemas name."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return value


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        tensor(name, value)


def integer(name: str, value: Any) -> Any:
    """An int, symbolic if it came that way. NumPy's integers are converted."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def number(name: str, value: Any) -> float:
    """A tensor is refused: reading it would wait for its device, and it would get no gradient."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


CONVERTERS: dict[type, Callable[[str, Any], Any]] = {Tensor: tensor, int: integer, float: number, bool: flag, str: text}
