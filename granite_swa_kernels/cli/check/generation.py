"""The part that runs `generate`. It imports transformers."""

import copy
from typing import Any

import torch
from torch import Tensor

from ...hf import decode_path, enable
from ..calls import WINDOW
from ..random_model import random_model
from .size import Size
from .verify import watch


def generate(size: Size, batch: int) -> str | None:
    """The logits of each step may be twice as far from float32's as those of transformers' eager attention are."""
    layer, width, steps = size.layer(), 128 if size.quick else 2560, 12 if size.quick else 200
    heads = {"num_attention_heads": layer.heads, "num_key_value_heads": layer.kv_heads, "head_dim": layer.dim}
    # With these scales the scores vary by about 1, so a wrong key or position shows in the logits.
    scales = {"initializer_range": width**-0.5, "attention_multiplier": layer.dim**-0.5}
    model = random_model(hidden_size=width, **heads, **scales).to(size.where, layer.dtype).eval()
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")

    length = WINDOW - 4 if size.quick else size.length  # the ring wraps round
    ids = torch.randint(model.config.vocab_size, (batch, length), device=size.where)
    starts = [37 * row % length for row in range(batch)]
    mask = (torch.arange(length) >= torch.tensor(starts)[:, None]).long().to(size.where)
    options = {"attention_mask": mask, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    watch(lambda: enable(model, replay=False).generate(ids, max_new_tokens=2, **options))  # a graph cannot be watched
    output = enable(model, replay=True).generate(ids, max_new_tokens=steps, **options)

    @torch.no_grad()
    def logits(reference: Any) -> Tensor:
        texts = (text[None, start:-1] for text, start in zip(output.sequences, starts, strict=True))
        return torch.cat([reference(text, use_cache=False).logits[:, -steps:] for text in texts]).float()

    plain, exact = logits(stock), logits(stock.float())
    ours, theirs = ((x - exact).norm(dim=-1).max().item() for x in (torch.stack(output.logits, 1), plain))
    if not ours <= 2 * theirs:
        raise AssertionError(f"a step's logits are off by {ours:.3g}, and by at most {theirs:.3g} with eager attention")
    path = decode_path(model)
    return f"passed, {path}" if size.where == "cuda" and "not replayed" in path else None
