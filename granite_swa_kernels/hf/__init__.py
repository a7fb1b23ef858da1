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

from .layer import attention_forward, paged_attention_forward
from .mask import build_mask
from .models import NAME, GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, enable

AttentionInterface.register(NAME, attention_forward)
AttentionInterface.register(f"paged|{NAME}", paged_attention_forward)
AttentionMaskInterface.register(NAME, build_mask)

__all__ = ["NAME", "GraniteSWAConfig", "GraniteSWAForCausalLM", "GraniteSWAModel", "enable"]
