"""Importing this package registers `attn_implementation="granite_swa"` with transformers."""

try:
    from transformers.utils.versions import require_version

    require_version("transformers>=5.17")
except ImportError as error:
    raise ImportError(
        f"granite_swa_kernels.hf needs transformers 5.17 or newer: pip install 'transformers>=5.17' ({error})",
        name="transformers",
    ) from error

from transformers import AttentionInterface, AttentionMaskInterface

from .cache import in_place
from .configs import MODEL_TYPES
from .integrations.peft import train_sinks
from .layer import NAME, PAGED_NAME, PARALLEL_NAME, attention_forward, paged_attention_forward
from .mask import build_mask
from .models import GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, enable
from .parallel import context_parallel, parallel_attention_forward
from .replay import decode_path

AttentionInterface.register(NAME, attention_forward)
AttentionInterface.register(PAGED_NAME, paged_attention_forward)
AttentionInterface.register(PARALLEL_NAME, parallel_attention_forward)
AttentionMaskInterface.register(NAME, build_mask)

__all__ = [
    "MODEL_TYPES",
    "NAME",
    "GraniteSWAConfig",
    "GraniteSWAForCausalLM",
    "GraniteSWAModel",
    "context_parallel",
    "decode_path",
    "enable",
    "in_place",
    "train_sinks",
]
