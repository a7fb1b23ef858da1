"""How much work a part does."""

from typing import NamedTuple

import torch

from ..calls import Layer


class Size(NamedTuple):
    where: str  # the type of device
    processors: int  # its SMs
    quick: bool

    @classmethod
    def of(cls, device: torch.device, quick: bool) -> "Size":
        """A CPU always gets the small sizes."""
        if device.type != "cuda":
            return cls(device.type, 1, True)
        return cls(device.type, torch.cuda.get_device_properties(device).multi_processor_count, quick)

    def layer(self, dim: int = 128, dtype: torch.dtype = torch.bfloat16) -> Layer:
        """Half of the model's heads are enough when quick, and where each takes twice the memory."""
        heads = (10, 2) if self.quick or dim * dtype.itemsize > 256 else (20, 4)
        return Layer(self.where, *heads, dim, dtype)

    @property
    def length(self) -> int:
        """Of a sequence. It is longer than the window, and no multiple of a tile."""
        return 233 if self.quick else 2077

    @property
    def tokens(self) -> int:
        """Of a batch. At full size each SM gets 20 tiles of 128 queries of a head."""
        return 2 * self.length if self.quick else 128 * self.processors

    @property
    def repeats(self) -> int:
        return 1 if self.quick else 30

    @property
    def gpu_bytes(self) -> int:
        """For a process: its context, and the oracle's float64 results and scores."""
        return 2**30 if self.quick else 2**31 + 20 * 2**20 * self.processors
