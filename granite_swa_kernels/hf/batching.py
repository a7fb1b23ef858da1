"""Keeps one model on these kernels under continuous batching.

transformers chooses the attention when it makes the manager. It moves to flash attention if that is installed, and its
later versions refuse every name but their own.
"""

import weakref
from typing import Any

from transformers import AttentionInterface

from .layer import NAME

# The earlier versions prefix any name with `paged|`.
_PREFIXES_NAMES = "paged|sdpa" in AttentionInterface()


class InitContinuousBatching:
    """One model's `init_continuous_batching`. It holds the model weakly, so `del model` still frees it at once."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise ReferenceError("the model has been freed: assign it to a variable before init_continuous_batching")
        init = type(model).init_continuous_batching
        if model.config._attn_implementation != NAME:
            return init(model, *args, **kwargs)
        if _PREFIXES_NAMES:
            owner, field, stand_in = model, "_supports_flash_attn", False
        else:
            owner, field, stand_in = model.config, "_attn_implementation", "paged|eager"  # type: ignore[assignment]
        own = getattr(owner, field)
        setattr(owner, field, stand_in)
        try:
            return init(model, *args, **kwargs)
        finally:
            setattr(owner, field, own)
