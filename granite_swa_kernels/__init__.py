"""Fused sliding-window and full attention with sinks, for GraniteSWA models."""

import importlib
from typing import TYPE_CHECKING, Any

from .api import apply_rope, attention, attention_varlen, attention_with_kvcache, merge_attention
from .ops import documents as _documents  # noqa: F401, an exported model may call these ops
from .ops import packed as _packed  # noqa: F401
from .sdpa import scaled_dot_product_attention

if TYPE_CHECKING:
    from .hf import GraniteSWAConfig as GraniteSWAConfig
    from .hf import GraniteSWAForCausalLM as GraniteSWAForCausalLM
    from .hf import GraniteSWAModel as GraniteSWAModel
    from .hf import enable as enable

__version__ = "0.3.0"
# What needs transformers is left out, so that `import *` works without transformers.
__all__ = [
    "apply_rope",
    "attention",
    "attention_varlen",
    "attention_with_kvcache",
    "merge_attention",
    "scaled_dot_product_attention",
]
_IN_HF = ("GraniteSWAConfig", "GraniteSWAForCausalLM", "GraniteSWAModel", "enable")


def __getattr__(name: str) -> Any:
    if name in _IN_HF:
        return getattr(importlib.import_module(".hf", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
