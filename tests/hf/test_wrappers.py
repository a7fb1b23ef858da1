"""The three wrapper classes, `enable`, and importing."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

import granite_swa_kernels
from granite_swa_kernels import GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, hf

from .tiny import (
    DEVICE,
    PADDING,
    SHAPE,
    assert_same,
    assert_same_generation,
    assert_same_step,
    generate,
    stock_model,
    tokens,
)


def is_enabled(model):
    return model.config._attn_implementation == "granite_swa" and isinstance(model.base_model, hf.model.Enabled)


def test_the_package_root_exports_the_wrappers():
    assert GraniteSWAForCausalLM is hf.GraniteSWAForCausalLM
    with pytest.raises(AttributeError, match="GraniteSWAForNothing"):
        granite_swa_kernels.GraniteSWAForNothing  # noqa: B018


@pytest.mark.parametrize("config_class", [GraniteSWAConfig, transformers.GraniteSWAConfig])
@pytest.mark.parametrize("model_class", [GraniteSWAModel, GraniteSWAForCausalLM])
def test_wrappers_are_enabled_and_initialise_like_their_parents(model_class, config_class):
    torch.manual_seed(0)
    model = model_class(config_class(**SHAPE))
    torch.manual_seed(0)
    stock = getattr(transformers, model_class.__name__)(transformers.GraniteSWAConfig(**SHAPE))
    assert is_enabled(model)
    assert isinstance(model, type(stock))
    assert stock.config._attn_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_checkpoints_pass_between_the_wrapper_and_stock_transformers(tied, tmp_path):
    stock = stock_model(tie_word_embeddings=tied)
    stock.save_pretrained(tmp_path / "stock")
    ours = GraniteSWAForCausalLM.from_pretrained(tmp_path / "stock").to(DEVICE)
    assert is_enabled(ours)
    assert isinstance(ours.config, GraniteSWAConfig)
    assert_same_step(ours, stock, tokens(), attention_mask=PADDING["right"])
    assert_same_generation(*(generate(model, tokens(), attention_mask=PADDING["left"]) for model in (ours, stock)))

    ours.save_pretrained(tmp_path / "ours")
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "stock")]
    assert configs[0] == configs[1]
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").to(DEVICE)
    assert again.config._attn_implementation == "eager"
    assert_same(again(tokens()).logits, stock(tokens()).logits)

    base = GraniteSWAModel.from_pretrained(tmp_path / "ours").to(DEVICE)
    assert is_enabled(base)
    assert_same(base(tokens()).last_hidden_state, stock.model(tokens()).last_hidden_state)


def test_loading_by_name(tmp_path):
    stock = stock_model()
    stock.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="granite_swa").to(DEVICE)
    assert ours.config._attn_implementation == "granite_swa"
    assert_same_step(ours, stock, tokens())
    wrapper = GraniteSWAForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert wrapper.config._attn_implementation == "eager"


def test_a_config_that_asks_for_attention_weights_stays_eager():
    model = GraniteSWAModel(GraniteSWAConfig(output_attentions=True, **SHAPE))
    assert model.config._attn_implementation == "eager"
    assert len(model(tokens().cpu()).attentions) == 2


@pytest.mark.parametrize("change", [{"sliding_window": "wide"}, {"layer_types": ["full_attention"]}])
def test_the_config_validates_like_its_parent(change):
    with pytest.raises(StrictDataclassError, match=next(iter(change))):
        GraniteSWAConfig(**{**SHAPE, **change})


def test_enable_changes_one_model_and_can_be_repeated_copied_and_undone():
    model, other = stock_model(), stock_model()
    holder = torch.nn.Sequential(model)
    assert hf.enable(holder) is holder
    assert hf.enable(model) is model
    assert is_enabled(model)
    assert is_enabled(copy.deepcopy(model))
    assert is_enabled(pickle.loads(pickle.dumps(model)))
    assert other.config._attn_implementation == "eager"
    model.set_attn_implementation("eager")
    assert torch.equal(model(tokens()).logits, other(tokens()).logits)


def test_enable_refuses_what_it_cannot_switch():
    with pytest.raises(TypeError, match="got str"):
        hf.enable("a/name")
    with pytest.raises(TypeError, match="Linear holds none"):
        hf.enable(torch.nn.Linear(2, 2))
    bloom = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1))
    with pytest.raises(ValueError, match="BloomModel does not use transformers' attention interface"):
        hf.enable(bloom)
