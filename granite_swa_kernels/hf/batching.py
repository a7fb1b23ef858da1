"""Keeps one model on these kernels under continuous batching, where transformers chooses the attention anew."""

from contextlib import nullcontext
from typing import Any

from .compat import keeping_attention
from .layer import NAME
from .override import Override


class InitContinuousBatching(Override):
    name = "init_continuous_batching"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        with keeping_attention(model) if model.config._attn_implementation == NAME else nullcontext():
            return type(model).init_continuous_batching(model, *args, **kwargs)
