"""What keeps hidden keys out of a block's results."""

import math

import torch
from torch import Tensor

from .blocks import Band

_HARMLESS = 2**15  # a hidden key or value below this overflows no product
_SHORT_ROW = 64  # more floats than any CPU's vector holds


def bias(band: Band, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[rows, 1, keys]`: 0 inside the band and -inf outside."""
    inside = torch.ones(band.rows, band.keys, dtype=torch.bool, device=device).triu_(band.low).tril_(band.high)
    return torch.where(inside, 0, -math.inf).to(dtype)[:, None]


def keeping_nan(keys: int, dtype: torch.dtype) -> Tensor | None:
    """A mask that hides nothing. Without it, torch's CPU flash kernel takes a short row of NaN for an empty one."""
    return torch.zeros(1, keys, dtype=dtype) if keys < _SHORT_ROW else None


def cleared(x: Tensor, hidden: Tensor) -> Tensor:
    """`[batch, heads, keys, dim]`, with nothing in the `hidden` slots that a weight of 0 would not cancel."""
    if x.is_cpu and (x.transpose(1, 2)[hidden].abs() < _HARMLESS).all():  # looking beats copying
        return x
    return torch.where(hidden[:, None, :, None], 0, x)
