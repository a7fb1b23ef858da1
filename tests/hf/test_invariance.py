"""`enable(model, batch_invariant=True)`: `generate` gives each layer's attention the bits of the training pass."""

import pytest
import torch
from torch import nn
from transformers import DynamicCache

from granite_swa_kernels import hf

from .test_compile import compiled_steps
from .test_replay import REPLAYED
from .tiny import CACHE, DEVICE, generate, stock_model, tokens

PROMPT, PADDING = 70, 7


class RowByRow(nn.Linear):
    """Matmuls are not ours, and theirs depend on the batch."""

    def forward(self, x):
        return (x.double() @ self.weight.double().T).to(x.dtype)


def invariant_model(on=True):
    model = stock_model(sliding_window=24, residual_multiplier=0.28).bfloat16()
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = RowByRow
    return hf.enable(model, batch_invariant=on)


def differing_logits(model, **options):
    """A padded row of `generate` against the same text alone, in one forward with gradients."""
    mask = (torch.arange(PROMPT, device=DEVICE) >= torch.tensor([[0], [PADDING]], device=DEVICE)).long()
    output = generate(model, tokens(2, PROMPT), attention_mask=mask, max_new_tokens=4, **options)
    trained = model(output.sequences[1:, PADDING:-1], use_cache=False).logits[0, -4:]
    return int((torch.stack(output.logits, 1)[1] != trained).sum())


@pytest.mark.parametrize(
    "way",
    [
        "chunks past the window",
        "the caller's cache",
        "static",
        pytest.param("chunks past the window", marks=pytest.mark.gpu, id="chunks on a GPU"),
        pytest.param("the caller's cache", marks=[pytest.mark.gpu, pytest.mark.slow], id="the caller's cache on a GPU"),
    ],
)
def test_generate_has_the_bits_of_the_training_pass(way):
    model = invariant_model()
    options = {
        "chunks past the window": {"prefill_chunk_size": 45},
        "static": {"cache_implementation": "static"},
        "the caller's cache": {CACHE: DynamicCache(config=model.config)},
    }
    assert differing_logits(model, **options[way]) == 0


@pytest.mark.gpu
@pytest.mark.slow
def test_they_differ_without_the_keyword():
    assert differing_logits(invariant_model(on=False), prefill_chunk_size=45) > 0


@pytest.mark.gpu
def test_a_replayed_step_has_the_bits_of_the_modules(graphs):
    model = hf.enable(stock_model().bfloat16(), batch_invariant=True)
    replayed = generate(model, tokens(1), max_new_tokens=12)
    assert hf.decode_path(model) == REPLAYED
    plain = generate(hf.enable(model, batch_invariant=True, replay=False), tokens(1), max_new_tokens=12)
    assert torch.equal(torch.stack(replayed.logits), torch.stack(plain.logits))


def test_generate_does_not_compile_the_step_on_a_static_cache():
    graphs, model = [], invariant_model()
    compiled_steps(model, tokens(), lambda graph, inputs: graphs.append(graph) or graph, max_new_tokens=2)
    assert (graphs, model.generation_config.disable_compile) == ([], None)


def test_a_compiled_packed_forward_passes_it_on():
    model, positions = invariant_model(), torch.arange(13, device=DEVICE)[None] % 5
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"batch_invariant.*float32"):
        model.float()(tokens(), position_ids=positions)


def test_what_cannot_keep_the_promise_is_refused_until_it_is_switched_off():
    model, mask = invariant_model(), torch.zeros(2, 1, 13, 13, device=DEVICE).bfloat16()
    for name, options in {"4D": {"attention_mask": mask}, "output_attentions": {"output_attentions": True}}.items():
        with pytest.raises(NotImplementedError, match=f"batch_invariant does not support.* {name}"):
            model(tokens(), **options)
    assert hf.enable(model)(tokens(), attention_mask=mask).logits.isfinite().all()
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        hf.enable(model, batch_invariant="yes")
