"""`generate` and the caches against stock eager."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from .tiny import (
    CACHE,
    PADDING,
    WINDOW,
    assert_same,
    assert_same_generation,
    by_name,
    generate,
    stock_model,
    tokens,
    twins,
)

CACHES = {
    "dynamic": lambda config, slots=None: DynamicCache(config=config),
    "static": lambda config, slots=32: StaticCache(config, slots),
}


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"num_beams": 3},
        {"prefill_chunk_size": 5},
        {"prefill_chunk_size": 3, "cache_implementation": "static"},
    ],
    ids=["dynamic", "static", "no-cache", "beams", "chunks", "static-chunks"],
)
def test_generate(options, padding):
    ours, stock = twins()
    options = {"attention_mask": PADDING[padding], **options}
    assert_same_generation(generate(ours, tokens(), **options), generate(stock, tokens(), **options))


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(
    "chunks",
    [[prompt] + [1] * 6 for prompt in (WINDOW - 1, WINDOW, WINDOW + 1)] + [[8, 8, 4]],
    ids=["below-window", "at-window", "past-window", "chunks-past-window"],
)
@torch.no_grad()
def test_a_filling_cache_gives_the_uncached_logits(chunks, kind):
    ours, stock = twins(switch=by_name)
    ids = tokens(length=sum(chunks))
    cache = CACHES[kind](ours.config)
    logits = [ours(chunk, **{CACHE: cache}).logits for chunk in ids.split(chunks, dim=1)]
    assert_same(torch.cat(logits, dim=1), stock(ids, use_cache=False).logits)


@torch.no_grad()
def test_a_static_cache_is_reusable_and_its_unused_slots_are_not_read():
    ours, stock = twins()
    ids = tokens(length=3)
    cache = StaticCache(ours.config, 32)
    ours(ids.flip(0), **{CACHE: cache})
    cache.reset()
    for layer in cache.layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    logits = [ours(chunk, **{CACHE: cache}).logits for chunk in ids.split([2, 1], dim=1)]
    assert_same(torch.cat(logits, dim=1), stock(ids).logits)


@pytest.mark.parametrize("kind", CACHES)
def test_a_padded_second_turn(kind):
    def two_turns(model):
        cache = {CACHE: CACHES[kind](model.config)}
        first = generate(model, tokens(), attention_mask=PADDING["left"], max_new_tokens=3, **cache).sequences
        ids = torch.cat([first, tokens(length=8)], dim=1)
        mask = torch.cat([PADDING["left"], torch.ones_like(first[:, :3]), PADDING["left"][:, :8]], dim=1)
        return generate(model, ids, attention_mask=mask, **cache)

    assert_same_generation(*map(two_turns, twins()))


def test_attention_weights_while_generating():
    actual, expected = (
        generate(model, tokens(), attention_mask=PADDING["left"], cache_implementation="static", output_attentions=True)
        for model in twins()
    )
    assert len(actual.attentions[-1]) == 2
    assert_same(actual.attentions, expected.attentions)


def test_assisted_decoding_with_a_sliding_assistant():
    ours, stock = twins()
    assistant = by_name(stock_model(seed=1))
    assistant.generation_config.assistant_confidence_threshold = 0.0  # draft several tokens at a time
    ids = tokens(batch=1)
    assert_same_generation(generate(ours, ids, assistant_model=assistant), generate(stock, ids))


@torch.no_grad()
def test_a_cache_that_can_roll_back_gives_the_uncached_logits():
    ours, stock = twins()
    ids = tokens()
    cache = DynamicCache(config=ours.config)
    cache.activate_past_recording()
    logits = [ours(chunk, **{CACHE: cache}).logits for chunk in ids.split([7, 1, 2, 3], dim=1)]
    assert_same(torch.cat(logits, dim=1), stock(ids).logits)
