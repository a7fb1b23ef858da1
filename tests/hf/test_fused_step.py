"""The step at batch 1: its error beside stock's, which models it serves, and what its kernels launch and move."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from granite_swa_kernels import hf
from granite_swa_kernels.hf.generation import fused_step, step

from .test_replay import CHANGES, NEW, REPLAYED, after, generate, with_lora
from .tiny import CACHE, DEVICE, stock_model, tokens, twins

GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.28, "logits_scaling": 10.0, "rms_norm_eps": 0.1}
FUSED = f"fused and {REPLAYED}"
pytestmark = pytest.mark.gpu


def rounded(dtype, **changes):
    stock = stock_model(**GRANITE | changes)
    for name, parameter in stock.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, 1.0, 0.3)
        parameter.data = parameter.data.to(dtype)  # as `from_pretrained` does, this leaves the frequencies wide
    return hf.enable(copy.deepcopy(stock)), stock


def assert_within_twice_stocks_error(output, stock, padding=0, last=NEW - 1):
    ids = output.sequences[:, padding:-1]
    with torch.no_grad():
        theirs, exact = (x(ids).logits[:, -last:].double() for x in (stock, copy.deepcopy(stock).double()))
    ours = torch.stack(output.logits[-last:], 1)
    for order in (2, torch.inf):
        assert 0 < (ours - exact).flatten().norm(order) <= 2 * (theirs - exact).flatten().norm(order)


@pytest.mark.parametrize(
    ("changes", "padding"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}, 6),
        ({"head_dim": 128, "layer_rope_theta": [0, 500.0]}, 0),
        pytest.param({"dtype": torch.float16, "tie_word_embeddings": True}, 0, marks=pytest.mark.slow),
        pytest.param(
            {"layer_rope_theta": [70.0, 500.0], "hidden_size": 50, "head_dim": 24, "intermediate_size": 33},
            6,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["yarn", "wide-heads", "float16", "odd-sizes"],
)
def test_its_error(changes, padding, graphs):
    ours, stock = rounded(**{"dtype": torch.bfloat16, **changes})
    mask = (torch.arange(13, device=DEVICE)[None] >= padding).long()
    assert_within_twice_stocks_error(generate(ours, tokens(1), attention_mask=mask), stock, padding)
    assert (graphs.replays, hf.decode_path(ours)) == (NEW - 2, FUSED)


def test_a_few_tokens_take_no_graph_and_begin_as_a_longer_text_does(graphs):
    ours, _ = rounded(torch.bfloat16)
    short = generate(ours, tokens(1), max_new_tokens=6)
    assert (graphs.captures, hf.decode_path(ours)) == (0, "fused and not replayed: too few steps")
    assert torch.equal(torch.stack(short.logits), torch.stack(generate(ours, tokens(1)).logits[:6]))


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.real_gpu("true concurrency, at the real model's size")
def test_the_2b_models_layers_after_a_long_prompt(batch, graphs, monkeypatch):
    """Only here are the kernels long enough to overlap, the keys split, and the graph replaced as the cache grows."""
    monkeypatch.setattr(step, "ROOM", 8)
    sizes = {"hidden_size": 2560, "intermediate_size": 8192, "num_attention_heads": 20, "num_key_value_heads": 4}
    ours, stock = rounded(torch.bfloat16, **sizes, head_dim=128, sliding_window=128, initializer_range=0.01)
    first, second = (generate(ours, tokens(batch, 2048 // batch), max_new_tokens=160) for _ in range(2))
    assert_within_twice_stocks_error(first, stock, last=159)
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))
    assert (graphs.captures, hf.decode_path(ours)) == (4, FUSED if batch == 1 else REPLAYED)


@pytest.mark.parametrize("name", ["new data", "config", "new module"])
def test_a_change_between_two_steps_is_noticed(name, graphs):
    """None of these reaches the cache, so the changed model can be the reference."""
    ours, stock = rounded(torch.bfloat16)
    output = generate(ours, tokens(1), max_new_tokens=24, **after(4, lambda: CHANGES[name](ours)))
    CHANGES[name](stock)
    assert_within_twice_stocks_error(output, stock, last=20)
    assert (graphs.captures, hf.decode_path(ours)) == (2, REPLAYED if name == "new module" else FUSED)


def _transposed(model):
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: twins()[0],
        lambda: rounded(torch.bfloat16, attention_bias=True)[0],
        lambda: rounded(torch.bfloat16, mlp_bias=True)[0],
        lambda: rounded(torch.bfloat16, hidden_act="gelu")[0],
        lambda: _transposed(rounded(torch.bfloat16)[0]),
        lambda: with_lora(rounded(torch.bfloat16)[0]),
    ],
    ids=["float32", "attention_bias", "mlp_bias", "gelu", "transposed", "lora"],
)
def test_anything_else_keeps_its_modules(make, graphs, monkeypatch):
    monkeypatch.setattr(fused_step, "project", None)
    generate(model := make(), tokens(1))
    assert hf.decode_path(model) == REPLAYED


def test_a_model_with_ligers_modules_is_fused(graphs):
    pytest.importorskip("liger_kernel")
    ours, stock = rounded(torch.bfloat16)
    assert_within_twice_stocks_error(generate(hf.enable(ours, liger=True), tokens(1)), stock)
    assert hf.decode_path(ours) == FUSED


def test_a_larger_batch_keeps_its_modules(graphs):
    generate(model := rounded(torch.bfloat16)[0])
    assert hf.decode_path(model) == REPLAYED


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.others = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if op.namespace == "granite_swa":
            self.ours.append(args)
        elif not op.is_view:
            self.others.append(out)
        return out


@torch.no_grad()
def test_six_launches_a_layer_move_the_weights_and_the_visible_cache(recorded):
    if recorded is None:
        pytest.skip("needs the simulator")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "sliding_window": 128}
    (ours, _), length = rounded(torch.bfloat16, **sizes), 1000
    cache = hf.in_place(getattr(ours(tokens(1, 1)), CACHE))
    for index in range(2):
        cache.update(*torch.randn(2, 1, 2, length - 1, 128, device=DEVICE).bfloat16(), index)
    assert step.reserve(cache, 1, torch.bfloat16)
    fused = step.Step(ours, {CACHE: cache, "attention_mask": torch.ones(1, length + 1, device=DEVICE)}, fused=True)
    fused.token.fill_(5), recorded.launches.clear()
    with Ops() as ops:
        fused.forward()

    assert len(recorded.launches) <= 6 * 2 + 1
    assert all(launch.dependent for launch in recorded.launches)
    weights = {x.data_ptr(): x.nbytes for name, x in ours.named_parameters() if "embed" not in name}
    least = sum(weights.values()) + (length + 128) * 2 * 2 * 128 * 2
    assert least <= sum(x.unique_read_bytes + x.unique_written_bytes for x in recorded.launches) <= 1.03 * least
    # No copy of a weight is made, and torch adds a few small ops for the embedding, RoPE's tables and the counters.
    assert set(weights) <= {x.data_ptr() for args in ops.ours for x in args if isinstance(x, torch.Tensor)}
    assert len(ops.others) <= 12
    assert max(x.numel() for x in ops.others if isinstance(x, torch.Tensor)) <= 512
