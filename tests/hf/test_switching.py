"""Which attention a model runs, whoever shares or copied its config or the model itself."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers

from granite_swa_kernels import GraniteSWAConfig, GraniteSWAForCausalLM, hf
from granite_swa_kernels.hf.cache import RingLayer

from .test_caches import Calls, cache_of
from .test_other_models import EXPERTS
from .test_packing import DOCUMENTS, POSITIONS, assert_documents_are_apart
from .tiny import (
    DEVICE,
    PADDING,
    SHAPE,
    assert_same,
    assert_same_generation,
    by_name,
    generate,
    stock_model,
    tokens,
    twins,
    wrapper,
)

Stock = transformers.GraniteSWAForCausalLM


def fused_layers(model):
    with Calls() as calls:
        model.to(DEVICE)(input_ids=tokens())
    return len(calls.attention)


def adapted(model, saved):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig("CAUSAL_LM", target_modules=["up_proj"], modules_to_save=saved)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("saved", [["self_attn"], ["layers.0", "norm"]], ids=["attention", "layer"])
@pytest.mark.parametrize("enabled", ["before", "after"])
@pytest.mark.parametrize("model_type", ["granite_swa", "llama"])
def test_modules_that_peft_copied_switch_with_their_model(model_type, enabled, saved):
    ours, stock = twins(model_type, switch=hf.enable if enabled == "before" else lambda model: model)
    ours = adapted(ours, saved) if enabled == "before" else hf.enable(adapted(ours, saved))
    inputs = {"input_ids": tokens(), "attention_mask": PADDING["right"]}
    assert fused_layers(ours) == 2
    assert_same(ours(**inputs).logits, stock(**inputs).logits)
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(**inputs).logits, stock(**inputs).logits)
    assert {x.config._attn_implementation for x in ours.modules() if hasattr(x, "config")} == {"eager"}
    assert fused_layers(by_name(ours)) == 2


@pytest.mark.parametrize("saved", ["self_attn", "layers.1"])
def test_under_the_name_alone_a_copied_module_that_still_runs_eager_is_refused(saved):
    ours = by_name(adapted(stock_model(), [saved]))
    with pytest.raises(RuntimeError, match=r"If PEFT has copied that module, call enable\(model\)"):
        ours(tokens(), position_ids=POSITIONS)
    assert_documents_are_apart(hf.enable(ours), stock_model(), DOCUMENTS, backward=False, position_ids=POSITIONS)


def test_a_module_that_was_copied_under_the_name_alone_is_right_whatever_the_model_runs_later():
    ours, stock = adapted(by_name(stock_model()), ["self_attn"]), stock_model()
    assert_documents_are_apart(ours, stock, DOCUMENTS, backward=False, position_ids=POSITIONS)
    ours.set_attn_implementation("eager")
    inputs = {"attention_mask": PADDING["holes"]}
    assert_same_generation(generate(ours, tokens(), **inputs), generate(stock, tokens(), **inputs))


@pytest.mark.parametrize("config_class", [GraniteSWAConfig, transformers.GraniteSWAConfig])
@pytest.mark.parametrize("make", [GraniteSWAForCausalLM, lambda config: hf.enable(Stock(config))])
def test_models_made_from_one_config_switch_apart(make, config_class):
    config = config_class(**SHAPE)
    first, second, stock = make(config), make(config), Stock(config)
    assert fused_layers(stock) == (2 if config_class is GraniteSWAConfig else 0)
    stock.set_attn_implementation("eager")
    assert list(map(fused_layers, (first, stock, second))) == [2, 0, 2]
    third = make(first.config)
    first.set_attn_implementation("eager")
    assert list(map(fused_layers, (first, second, third))) == [0, 2, 2]


def test_a_part_of_an_enabled_model_keeps_its_config():
    ours, _ = twins()
    assert hf.enable(ours.model).config is ours.config


def test_new_modules_of_the_fused_classes_run():
    ours, stock = twins()
    for model in (ours, stock):
        torch.manual_seed(1)
        model.model.layers[1] = type(model.model.layers[1])(model.config, 1).to(DEVICE)
        model.model.norm = type(model.model.norm)(SHAPE["hidden_size"]).to(DEVICE)
    assert_same(ours(tokens()).logits, stock(tokens()).logits)


def test_a_holder_keeps_its_models_config_and_its_second_model_stays():
    holder = torch.nn.Module()
    holder.config = transformers.GraniteSWAConfig(**SHAPE)
    holder.policy, holder.reference = Stock(holder.config), Stock(holder.config)
    hf.enable(holder)
    assert holder.config is holder.policy.config is holder.policy.model.layers[0].self_attn.config
    assert (fused_layers(holder.policy), fused_layers(holder.reference)) == (2, 0)


@pytest.mark.parametrize(
    ("model_type", "switch", "changes"),
    [
        ("granite_swa", wrapper, {}),
        *((name, hf.enable, EXPERTS) for name in ("granitemoe_swa", "gpt_oss")),
        *((name, hf.enable, {}) for name in ("granite_swa", "gemma2", "gemma3_text")),
    ],
)
def test_the_config_may_ask_for_attention_weights_later(model_type, switch, changes, tmp_path):
    ours, stock = twins(model_type, switch=switch, **changes)
    ours.config.output_attentions = stock.config.output_attentions = True
    assert len(ours(tokens()).attentions) == 2
    assert_same(ours(tokens()).attentions, stock(tokens()).attentions)
    assert_same_generation(generate(ours, tokens()), generate(stock, tokens()))
    assert ours(tokens(), output_attentions=False).attentions is None
    assert pickle.loads(pickle.dumps(ours.config)).output_attentions
    ours.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).output_attentions
    ours.config.output_attentions = False
    assert fused_layers(ours) == 2
    assert type(transformers.AutoModelForCausalLM.from_config(ours.config)) is type(stock)
    ours.set_attn_implementation("flex_attention")
    with pytest.raises(ValueError, match="output_attentions"):
        ours.config.output_attentions = True


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("switch", [hf.enable, wrapper])
def test_a_copy_of_a_model_outlives_it(switch, duplicate):
    ours, stock = twins(switch=switch)
    original, ours = weakref.ref(ours), duplicate(ours)
    assert original() is None
    output = generate(ours, tokens())
    assert_same_generation(output, generate(stock, tokens()))
    assert isinstance(cache_of(output).layers[1], RingLayer)
    ours.set_attn_implementation("eager")
    assert fused_layers(ours) == 0


class Reward(transformers.PreTrainedModel):
    """It names no base model, takes no keywords, and changes the inputs before it passes them on."""

    def __init__(self, backbone):
        super().__init__(backbone.config)
        self.backbone = backbone
        self.post_init()

    def forward(self, ids):
        return self.backbone(ids[:1].repeat(2, 1), position_ids=POSITIONS, use_cache=False)[0]


@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForCausalLM])
def test_a_model_of_the_users_that_wraps_one_is_called_as_it_was_written(auto):
    stock = Reward(stock_model(auto=auto))
    ours = hf.enable(copy.deepcopy(stock))
    with Calls() as calls, torch.no_grad():
        assert_same(ours(tokens()), stock(tokens()))
    assert len(calls.attention) >= 2
