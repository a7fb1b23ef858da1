"""Stands in for the hub layers that transformers 5.27 puts into a model by default once that is on a GPU.

`install()` replaces only the download. transformers and `kernels` then do all that they would with the real layers.
"""

from typing import Any

import torch
from torch import nn


class LigerRMSNorm(nn.Module):
    has_backward = can_torch_compile = True

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        wide = hidden_states.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * normed.to(hidden_states.dtype)


class Silu(nn.Module):
    has_backward = can_torch_compile = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(x)


_LAYERS = {layer.__name__: layer for layer in (LigerRMSNorm, Silu)}


def install() -> None:
    from kernels import LayerRepository

    def load(repository: Any) -> type[nn.Module]:
        if repository.layer_name not in _LAYERS:
            raise FileNotFoundError("no build for this machine")  # `kernels` then keeps the module's own forward
        return _LAYERS[repository.layer_name]

    LayerRepository.load = load
