"""Which models take the fused RoPE. Its results are checked wherever an enabled model meets stock eager."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from granite_swa_kernels import hf
from granite_swa_kernels.ops import rope

from .test_other_models import EXPERTS
from .tiny import assert_same, by_name, stock_model, tokens, twins


class Rotations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.inverse = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is rope.rope:
            self.inverse.append(args[4])
        return func(*args, **(kwargs or {}))


def rotations(model):
    """The calls of the op in one training step: False for each forward one, True for each backward one."""
    with Rotations() as seen:
        model(tokens(), labels=tokens()).loss.backward()
    return seen.inverse


@pytest.mark.parametrize(
    ("model_type", "changes", "layers"),
    [
        ("granite_swa", {}, 2),
        ("granite_swa", {"layer_rope_theta": [0, 100.0]}, 1),
        ("granitemoe_swa", EXPERTS, 2),
        ("gpt_oss", EXPERTS, 2),
        ("llama", {}, 0),
    ],
)
def test_one_call_each_way_in_each_layer_with_rope(model_type, changes, layers):
    assert rotations(twins(model_type, **changes)[0]) == [False] * layers + [True] * layers


def test_other_models_in_the_process_keep_the_stock_rope():
    ours, stock = twins()
    assert rotations(stock) == rotations(by_name(stock_model())) == []
    ours.set_attn_implementation("eager")
    assert rotations(ours) == []
    assert len(rotations(by_name(ours))) == 4


def test_a_subclass_keeps_its_forward():
    model = stock_model()
    attention = model.model.layers[0].self_attn
    attention.__class__ = type("Custom", (type(attention),), {})
    assert rotations(hf.enable(model)) == [False, True]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_module_called_alone_fills_the_cache_as_the_stock_one_does():
    def run(model):
        hidden, cache = model.model.embed_tokens(tokens()), DynamicCache(config=model.config)
        tables = model.model.rotary_emb(hidden, tokens())
        out, _ = model.model.layers[0].self_attn(hidden, tables, hidden.new_zeros(2, 1, 13, 13), past_key_values=cache)
        return out, cache.layers[0].keys, cache.layers[0].values

    assert_same(*map(run, twins()))


@pytest.mark.parametrize("rope_type", ["linear", "dynamic", "yarn"])
@pytest.mark.parametrize(("model_type", "changes"), [("granite_swa", {}), ("gpt_oss", EXPERTS)])
@pytest.mark.parametrize(("share", "covered"), [(0.5, 32), (0.75, 48)])
def test_tables_for_part_of_a_head_are_refused_as_in_stock(model_type, changes, rope_type, share, covered):
    parameters = {"rope_type": rope_type, "factor": 2.0, "rope_theta": 1e4, "partial_rotary_factor": share}
    ours, stock = twins(model_type, rope_parameters=parameters, **changes)
    with pytest.raises(ValueError, match=f"heads of 64, but its RoPE tables cover {covered}.*partial_rotary_factor"):
        ours(tokens())
    with pytest.raises(RuntimeError, match="must match the size"):
        by_name(stock)(tokens())


@torch.no_grad()
def test_layers_of_one_type_keep_their_own_angles():
    ours, stock = twins(num_hidden_layers=4, layer_types=["sliding_attention"] * 4, layer_rope_theta=[10, 10, 1e4, 10])
    assert_same(ours(tokens()).logits, stock(tokens()).logits)
