"""Trained weights for a GraniteSWA model: granite-4.0-350m has its layers, without the window and the sinks."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from granite_swa_kernels import GraniteSWAConfig, GraniteSWAForCausalLM

SOURCE = "ibm-granite/granite-4.0-350m"
SHARED_SETTINGS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling", "rope_parameters"),
    *("max_position_embeddings", "tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
)


def download() -> str:
    return snapshot_download(SOURCE, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def save_as_granite_swa(downloaded: str, folder: Path) -> None:
    """The weights keep the dtype that they were stored in."""
    _as_granite_swa(AutoModelForCausalLM.from_pretrained(downloaded, dtype=torch.bfloat16)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(downloaded).save_pretrained(folder)


def _as_granite_swa(source: Any) -> Any:
    """Sinks of -1e4 take no weight, so on prompts within the window this is the source model."""
    settings = {name: getattr(source.config, name) for name in SHARED_SETTINGS}
    config = GraniteSWAConfig(intermediate_size=source.config.shared_intermediate_size, **settings)
    weights = {}
    for name, weight in source.state_dict().items():
        layer, _, part = name.partition(".shared_mlp.")
        if part == "input_linear.weight":
            gate, up = (half.clone() for half in weight.chunk(2))
            weights.update({f"{layer}.mlp.gate_proj.weight": gate, f"{layer}.mlp.up_proj.weight": up})
        else:
            weights[f"{layer}.mlp.down_proj.weight" if part else name] = weight
    for index in range(config.num_hidden_layers):
        weights[f"model.layers.{index}.self_attn.sinks"] = torch.full((config.num_attention_heads,), -1e4)
    return GraniteSWAForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=source.dtype)
