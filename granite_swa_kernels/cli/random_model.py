"""A model for the commands that needs no download."""

from typing import Any

import torch

from ..hf import GraniteSWAConfig, GraniteSWAForCausalLM


def random_model(**changes: Any) -> Any:
    """A full and a window layer with granite-swash-2b's attention, around a small MLP and vocabulary."""
    options: dict[str, Any] = {
        "num_hidden_layers": 2,
        "intermediate_size": 256,
        "vocab_size": 1024,
        "attention_multiplier": 1 / 128,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = GraniteSWAForCausalLM(GraniteSWAConfig(**options | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=3.0)
    return model
