"""Writes the files beside it: what a user of an earlier release may have stored.

Run it with that release first on the path, under the oldest torch and transformers that it supports:

    PYTHONPATH=CHECKOUT_OF_c41a3b6 python tests/hf/released/make.py
    PYTHONPATH=CHECKOUT_OF_9c67dfe python tests/hf/released/make.py -2
"""

import copy
import io
import lzma
import pickle
import sys
from pathlib import Path

import torch
import transformers

from granite_swa_kernels import GraniteSWAConfig, GraniteSWAForCausalLM, hf

SUFFIX = "".join(sys.argv[1:])
SHAPE = {
    "vocab_size": 11,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "sliding_window": 4,
    "initializer_range": 0.5,
    "bos_token_id": None,
    "eos_token_id": None,
}


class Program(torch.nn.Module):
    """A padded forward, a packed one, and a step that appends to a static cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions):
        cache = hf.in_place(transformers.StaticCache(self.model.config, 16))
        padded = self.model(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache).logits
        step = self.model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits
        return torch.cat([padded, step], 1), self.model(ids, position_ids=positions, use_cache=False).logits


def write(name, data):
    (Path(__file__).parent / f"{name.replace('.', SUFFIX + '.')}.xz").write_bytes(lzma.compress(data))


def others(enabled):
    """What the first release did not have."""
    models = {name: copy.deepcopy(enabled) for name in ("base", "context_parallel", "switched_off", "no_replay")}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    hf.enable(hf.context_parallel(models["context_parallel"]))
    models["switched_off"].set_attn_implementation("eager")
    hf.enable(models["no_replay"], replay=False)
    return models | {"base": models["base"].model}


@torch.no_grad()
def main():
    torch.manual_seed(0)
    wrapper = GraniteSWAForCausalLM(GraniteSWAConfig(**SHAPE)).eval()
    for layer in wrapper.model.layers:
        layer.self_attn.sinks.normal_()
    enabled = transformers.GraniteSWAForCausalLM(transformers.GraniteSWAConfig(**SHAPE)).eval()
    enabled.load_state_dict(wrapper.state_dict())
    hf.enable(enabled)
    ids = torch.randint(11, (1, 9))
    caches = {}
    for kind in ("dynamic", "static"):
        options = {"cache_implementation": kind, **({"max_cache_len": 16} if kind == "static" else {})}
        output = copy.deepcopy(wrapper).generate(ids, max_new_tokens=3, return_dict_in_generate=True, **options)
        caches[kind] = output.sequences, output.past_key_values
    write("models.pickle", pickle.dumps({"wrapper": wrapper, "enable": enabled, **(others(enabled) if SUFFIX else {})}))
    write("caches.pickle", pickle.dumps(caches))
    if not SUFFIX:  # the seed gives both releases the same
        write("weights.pickle", pickle.dumps((SHAPE, wrapper.state_dict())))

    program = torch.export.export(Program(wrapper), (ids, torch.arange(9)[None] > 1, torch.arange(9)[None] % 5))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # paths of the machine that made it
    torch.export.save(program, file := io.BytesIO())
    write("program.pt2", file.getvalue())


if __name__ == "__main__":
    main()
