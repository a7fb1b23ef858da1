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

from . import old_names
from .attention.functions import attention_forward, paged_attention_forward
from .attention.mask import build_mask
from .cache import in_place
from .configs import MODEL_TYPES, NAME, PAGED_NAME, PARALLEL_NAME
from .generation.replay import decode_path
from .integrations.parallel import context_parallel, parallel_attention_forward
from .integrations.peft import train_sinks
from .mixins import restore
from .model import GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, enable

AttentionInterface.register(NAME, attention_forward)
AttentionInterface.register(PAGED_NAME, paged_attention_forward)
AttentionInterface.register(PARALLEL_NAME, parallel_attention_forward)
AttentionMaskInterface.register(NAME, build_mask)
for _pickled in (GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, restore):
    _pickled.__module__ = __name__
old_names.install()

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
    "restore",
    "train_sinks",
]
