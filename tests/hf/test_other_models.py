"""The other supported models, and the masks and options that are refused."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AttentionInterface, AutoModelForTokenClassification, masking_utils

from .tiny import DEVICE, PADDING, assert_same, assert_same_generation, assert_same_step, generate, tokens, twins

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}


def require(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("granitemoe_swa", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("flint", {}),
        ("gemma2", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
        ("gemma3_text", {"query_pre_attn_scalar": 9}),
        ("mistral", {"layer_types": ["sliding_attention"] * 2}),
        ("qwen3", {"use_sliding_window": True}),
        ("mimo_v2_flash", {"v_head_dim": 32, "num_key_value_heads": 1, "mlp_layer_types": ["dense", "dense"]}),
    ],
)
def test_decoders(model_type, changes):
    require(model_type)
    ours, stock = twins(model_type, **changes)
    # Left padding is left to generation: with no sink, eager gives a row that sees nothing the mean of all values.
    assert_same_step(ours, stock, tokens(), attention_mask=PADDING["right"][:1].expand(2, -1))
    assert_same_generation(*(generate(model, tokens(), attention_mask=PADDING["left"]) for model in (ours, stock)))


def test_a_bidirectional_encoder():
    ours, stock = twins("openai_privacy_filter", AutoModelForTokenClassification, **EXPERTS)
    assert_same(*(model(tokens(), attention_mask=PADDING["holes"]).logits for model in (ours, stock)))


def test_a_model_without_layer_types_gets_its_static_mask_back():
    ours, stock = twins("llama")
    del ours.config.layer_types, stock.config.layer_types, ours.config.sliding_window, stock.config.sliding_window
    options = {"attention_mask": PADDING["left"], "cache_implementation": "static"}
    assert_same_generation(generate(ours, tokens(), **options), generate(stock, tokens(), **options))


@pytest.mark.parametrize(("model_type", "cause"), [("deepseek_v4", "compressed keys"), ("hy_v4", "top-k key indices")])
def test_models_that_select_their_keys_are_refused(model_type, cause):
    config = CONFIG_MAPPING[model_type](attn_implementation="granite_swa")
    with pytest.raises(NotImplementedError, match=cause):
        masking_utils.create_causal_mask(config, torch.zeros(1, 4, 8), None, None)


@pytest.mark.parametrize("build", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask])
@pytest.mark.parametrize("positions", [None, torch.tensor([[0, 1, 2, 0]])], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda batch, head, query, key: key == 0},
        {"and_mask_function": lambda batch, head, query, key: key != 1},
        {"block_sequence_ids": torch.tensor([[-1, 0, 0, -1]])},
    ],
    ids=lambda overlay: next(iter(overlay)),
)
def test_mask_overlays_are_refused(overlay, positions, build):
    config = CONFIG_MAPPING["granite_swa"](attn_implementation="granite_swa")
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(overlay))):
        build(config, torch.zeros(1, 4, 8), None, None, position_ids=positions, **overlay)


def test_chunked_attention_is_refused():
    config = CONFIG_MAPPING["granite_swa"](attn_implementation="granite_swa", attention_chunk_size=2)
    with pytest.raises(NotImplementedError, match="attention_chunk_size=2"):
        masking_utils.create_chunked_causal_mask(config, torch.zeros(1, 4, 8), None, None)


@pytest.mark.parametrize("name", ["indices", "block_indices", "position_bias", "sinks"])
def test_options_that_change_the_scores_are_refused(name):
    x = torch.zeros(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        AttentionInterface()["granite_swa"](None, x, x, x, None, **{name: x})


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(2, 13, 13), ValueError, r"2 or 4 dimensions, got shape \[2, 13, 13\]"),
        (torch.ones(2, 15), ValueError, "has 13 keys, but its attention mask covers 15"),
        (torch.ones(2, 11), ValueError, "has 13 keys, but its attention mask covers 11"),
        ({"full_attention": None, "sliding_attention": None}, TypeError, "or a 4D tensor, got NoneType"),
    ],
)
def test_masks_that_do_not_fit_are_refused(mask, error, message):
    ours, _ = twins()
    with pytest.raises(error, match=message):
        ours(tokens(), attention_mask=mask.to(DEVICE) if torch.is_tensor(mask) else mask, use_cache=False)


def test_the_paged_name_is_refused_outside_continuous_batching():
    x = torch.zeros(1, 1, 4, 8)
    with pytest.raises(ValueError, match="only under continuous batching"):
        AttentionInterface()["paged|granite_swa"](None, x, x, x, None)


def test_a_module_that_only_sdpa_would_make_bidirectional_is_refused():
    ours, stock = twins("qwen3", layer_types=["full_attention"] * 2)
    stock.set_attn_implementation("sdpa")
    for model in (ours, stock):
        for layer in model.model.layers:
            layer.self_attn.is_causal = False
    with pytest.raises(ValueError, match="is_causal"):
        ours(tokens())
    assert_same(ours(tokens(), is_causal=False).logits, stock(tokens()).logits)
