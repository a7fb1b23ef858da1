"""The host time that the transformers layer adds to the public functions: `python -m bench.layer`.

Those functions and the projections are replaced by ones that return at once, so it needs no GPU. The target for the
attention function is 15 us on the host of the H100 that was timed, which is about 6 us on a recent CPU.
"""

import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.masking_utils import create_sliding_window_causal_mask

from granite_swa_kernels import hf
from granite_swa_kernels.hf import compat
from granite_swa_kernels.hf.attention import functions, modules
from granite_swa_kernels.hf.attention.packing import FOUND, Found

from .step import stock_model

PROMPT = 256


def microseconds(call: Callable[[], object]) -> float:
    """The fastest of many short runs, which other processes disturb the least."""
    return min(timeit.repeat(call, number=200, repeat=200)) / 200 * 1e6


def calls(model: Any, cache: Any, padded: bool) -> Iterator[Callable[[], object]]:
    """The attention function of a window layer, and then its fused module."""
    module, config, training = model.model.layers[1].self_attn, model.config, cache is None
    tokens = PROMPT if training else 1
    hidden, positions = torch.zeros(1, tokens, config.hidden_size), torch.arange(tokens)[None]
    padding = torch.ones(1, tokens if training else int(cache.get_seq_length()) + 1) if padded else None
    mask: Any = create_sliding_window_causal_mask(config, hidden, padding, cache)
    q, k = (torch.zeros(1, 1, length, module.head_dim, requires_grad=training) for length in (tokens, mask.kv_length))
    options = {"position_ids": positions, "use_cache": not training, FOUND: Found(None)}
    scoring = {"dropout": 0.0, "scaling": 1.0, "sliding_window": config.sliding_window, "s_aux": module.sinks}
    yield lambda: functions.attention_forward(module, q, k, k, mask, **scoring, **options)

    tables, projected = (
        model.model.rotary_emb(hidden, positions),
        q[0].detach().to(model.dtype).requires_grad_(training),
    )
    if not training:
        projected = projected.repeat(1, 1, config.num_key_value_heads)
    with mock.patch.dict(module._modules, dict.fromkeys(module._modules, lambda x: projected)):
        yield lambda: module.forward(hidden, tables, mask, **options, **{compat.CACHE: cache})


def main() -> None:
    model = hf.enable(stock_model("cpu", num_hidden_layers=2))
    print(f"torch {torch.__version__}, transformers {transformers.__version__}.")
    print("| Call | The attention function, us | The fused module, us |\n|---|---|---|")
    for name in ("Training", "Training, padded", "Decoding", "Decoding, padded"):
        cache = None
        with torch.set_grad_enabled(name.startswith("Training")):
            if not torch.is_grad_enabled():
                cache = getattr(model(torch.zeros(1, PROMPT, dtype=torch.long)), compat.CACHE)
            stub: Any = dict.fromkeys(("attention", "attention_with_kvcache"), lambda q, *args, **options: q)
            with mock.patch.multiple(functions, **stub), mock.patch.object(modules, "apply_rope", lambda *x: x[:2]):
                times = [f"{microseconds(call):.1f}" for call in calls(model, cache, "padded" in name)]
        print(f"| {name} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
