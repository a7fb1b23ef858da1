"""Continuous batching against each request generated alone by stock eager."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import continuous_api

from granite_swa_kernels import hf
from granite_swa_kernels.hf.attention import functions as layer

from .tiny import CACHE, by_name, generate, stock_model, tokens, twins, wrapper

PROMPTS = [tokens(1, length)[0].tolist() for length in (3, 13, 6)]
NEW_TOKENS = 6


def generate_batch(model, **options):
    """Eight tokens a step split the longest prompt, and mix its parts with other requests' decoding."""
    results = model.generate_batch(
        PROMPTS,
        generation_config=GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=8),
        progress_bar=False,
        **options,
    )
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


def each_alone(stock):
    runs = (generate(stock, torch.tensor([x], device=stock.device), max_new_tokens=NEW_TOKENS) for x in PROMPTS)
    return {tuple(x): run.sequences[0, -NEW_TOKENS:].tolist() for x, run in zip(PROMPTS, runs, strict=True)}


@pytest.fixture
def windows(monkeypatch):
    """The windows that the packed kernels were called with. Flash attention seems to be installed."""
    seen, varlen = set(), layer.attention_varlen
    monkeypatch.setattr(layer, "attention_varlen", lambda *x, **y: seen.add(y["window"]) or varlen(*x, **y))
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **options: True)
    return seen


@pytest.mark.parametrize("switch", [hf.enable, wrapper])
def test_requests_get_the_tokens_that_they_get_alone(switch, windows):
    ours, stock = (model.cpu() for model in twins(switch=switch))
    assert generate_batch(ours) == each_alone(stock)
    assert windows == {None, 4}
    assert (ours.config._attn_implementation, ours._supports_flash_attn) == ("granite_swa", True)


@pytest.mark.gpu
def test_on_a_gpu(windows):
    ours, stock = twins()
    assert generate_batch(ours) == each_alone(stock)
    assert windows == {None, 4}


def test_a_kept_manager_in_half_precision_does_not_move_to_flash_attention(windows):
    ours = hf.enable(stock_model().to("cpu", torch.bfloat16))
    first = generate_batch(ours, persistent_manager=True)
    windows.clear()
    assert generate_batch(ours, persistent_manager=True) == first
    assert [len(generated) for generated in first.values()] == [NEW_TOKENS] * 3
    assert windows == {None, 4}


def test_the_name_alone_is_right_or_refused():
    ours, stock = (model.cpu() for model in twins(switch=by_name))
    ours._supports_flash_attn = False
    if CACHE == "cache":
        with pytest.raises(ValueError, match="granite_swa is not supported for continuous batching"):
            generate_batch(ours)
    else:
        assert generate_batch(ours) == each_alone(stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_batches_on_its_own_and_a_deleted_model_is_freed_at_once(duplicate):
    model = hf.enable(stock_model().cpu())
    other, weight = duplicate(model), weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert weight() is None
    assert other.init_continuous_batching(GenerationConfig(eos_token_id=-1)).model is other
