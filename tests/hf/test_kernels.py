"""Whole models through each backend's compiled kernels, with prompts longer than a window of 128."""

import itertools
from functools import partial

import pytest
import torch

from granite_swa_kernels import apply_rope, attention, attention_varlen, attention_with_kvcache, hf
from granite_swa_kernels.hf.attention import functions as layer
from granite_swa_kernels.hf.attention import modules

from .test_generation import CACHES
from .tiny import CACHE, DEVICE, gradients, tokens, twins

KERNELS = pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
LENGTH = 150
SLOTS = torch.arange(LENGTH, device=DEVICE)[None]
HOLES = torch.cat([SLOTS >= 9, (SLOTS % 50 != 7) & (SLOTS < 140)])


@pytest.fixture
def models(backend, kernels, runner, monkeypatch):
    """`auto` takes no kernel for CPU tensors, so the layers are made to name one."""
    monkeypatch.setattr(layer, "attention", partial(attention, backend=backend))
    monkeypatch.setattr(layer, "attention_varlen", partial(attention_varlen, backend=backend))
    monkeypatch.setattr(modules, "apply_rope", partial(apply_rope, backend="triton"))
    yield twins(head_dim=128, sliding_window=128, attention_multiplier=0.2)
    if runner == "ptxsim":
        assert {launch.name for launch in kernels.launches} - {"mask_spans"} > {"rotate_rows"}


def assert_as_accurate_as_stock_eager(run, ours, stock, half):
    """`run(model)` returns tensors. Under autocast, each may be twice as far from float32's as stock eager's is."""
    exact = run(stock)
    with torch.autocast(DEVICE.type, half):
        actual, rounded = run(ours), run(stock)
    for index, (a, r, e) in enumerate(zip(actual, rounded, exact, strict=True)):
        assert 0 < (a - e).norm() <= 2 * (r - e).norm() < 0.2 * e.norm(), index


@pytest.mark.parametrize(
    "inputs",
    [{}, {"attention_mask": HOLES}, {"position_ids": torch.cat([SLOTS % 140, SLOTS % 60])}],
    ids=["dense", "holes", "packed"],
)
@KERNELS
def test_a_training_step(inputs, models, half):
    ids = tokens(length=LENGTH)

    def step(model):
        model.zero_grad()
        output = model(ids, labels=ids, use_cache=False, **inputs)
        (1024 * output.loss).backward()  # float16 needs its gradients scaled
        found = gradients(model)
        groups = ([x for name, x in found.items() if part in name] for part in ("sinks", "q_proj", "k_proj", "v_proj"))
        return output.logits.float(), *map(torch.cat, groups)

    assert_as_accurate_as_stock_eager(step, *models, half)


@pytest.mark.parametrize(("kind", "in_place"), [("dynamic", True), ("static", True), ("static", False)])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("cache_backend", ["triton", "cuda"], indirect=True)
@torch.no_grad()
def test_chunked_prefill_and_decoding(kind, in_place, models, cache_backend, half, monkeypatch):
    monkeypatch.setattr(layer, "attention_with_kvcache", partial(attention_with_kvcache, backend=cache_backend))
    ours, stock = models
    ids = tokens(length=LENGTH)

    def logits(model):
        if model is stock:
            return [stock(ids, attention_mask=HOLES, use_cache=False).logits[:, 100:].float()]
        cache = CACHES[kind](model.config, 160)
        cache = {CACHE: hf.in_place(cache) if in_place else cache}
        chunks = itertools.pairwise((0, 100, 146, 148, 149, 150))
        parts = [model(ids[:, start:end], attention_mask=HOLES[:, :end], **cache).logits for start, end in chunks]
        return [torch.cat(parts[1:], dim=1).float()]

    assert_as_accurate_as_stock_eager(logits, ours, stock, half)


@KERNELS
def test_a_padded_or_packed_step_counts_at_most_15_percent_more_than_a_dense_one(models, kernels, runner, half):
    """The simulator counts how long each launch would keep an H100's busiest unit busy. Nothing is timed."""
    if runner != "ptxsim":
        pytest.skip("needs the simulator")
    ids, slots = tokens(length=512), torch.arange(512)[None]

    def cost(**inputs):
        kernels.launches.clear()
        with torch.autocast("cpu", half):
            loss = models[0](ids, labels=ids, **inputs).loss
        loss.backward()
        return sum(max(launch.h100_bounds.values()) for launch in kernels.launches if launch.name != "rotate_rows")

    dense = cost()
    for inputs in (
        {"attention_mask": torch.ones_like(ids)},
        {"attention_mask": torch.cat([slots >= 37, slots < 490])},
        {"position_ids": torch.cat([slots % 477, slots % 201])},
    ):
        assert cost(**inputs) <= 1.15 * dense
