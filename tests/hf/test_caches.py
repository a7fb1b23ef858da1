"""The caches that an enabled model makes for itself, and the ops of a decode step."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache
from transformers.masking_utils import create_masks_for_generate

from bench import step
from granite_swa_kernels import hf
from granite_swa_kernels.hf import cache as layers
from granite_swa_kernels.ops import attention as ops
from granite_swa_kernels.ops import kvcache

from .test_generation import CACHES
from .test_other_models import EXPERTS
from .tiny import (
    CACHE,
    DEVICE,
    PADDING,
    WINDOW,
    assert_same,
    assert_same_generation,
    by_name,
    generate,
    gradients,
    stock_model,
    tokens,
    twins,
)

KINDS = pytest.mark.parametrize("kind", CACHES)
HOLES = torch.cat([PADDING["holes"], PADDING["left"], PADDING["right"]], dim=1)


class Calls(TorchDispatchMode):
    """The attention ops, and the most that any other op allocates in tensors of heads."""

    def __init__(self):
        super().__init__()
        self.attention, self.rings, self.largest = [], set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        names = {ops.attention: "prefill", kvcache.read_kvcache: "read", kvcache.attention_with_kvcache: "append"}
        if func in names:
            self.attention.append(names[func])
            if names[func] == "append" and args[12]:
                self.rings.add((args[1].data_ptr(), args[1].shape[1]))
        elif not func.is_view:
            sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x) and x.ndim == 4]
            self.largest = max([self.largest, *sizes])
        return result


def cache_of(output):
    return getattr(output, CACHE)


def run(model, cache, start, *ends, mask=HOLES, **options):
    """The logits of tokens `start` to `ends[-1]`, in one forward for each end."""
    ids, parts = tokens(length=39), []
    for end in ends:
        parts.append(model(ids[:, start:end], attention_mask=mask[:, :end], **{CACHE: cache}, **options).logits)
        start = end
    return torch.cat(parts, dim=1)


def uncached(model, start, end):
    return model(tokens(length=39)[:, :end], attention_mask=HOLES[:, :end], use_cache=False).logits[:, start:]


@torch.no_grad()
def decoded(model, kind):
    """A cache of 11 tokens, the last of them appended in place."""
    cache = hf.in_place(CACHES[kind](model.config, 39))
    run(model, cache, 0, 9, 10, 11)
    return cache


@pytest.mark.parametrize("length", [1, WINDOW - 1, 13])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("granite_swa", {"layer_rope_theta": [0, 100.0], "residual_multiplier": 0.6}),
        ("granitemoe_swa", EXPERTS),
        ("gpt_oss", {**EXPERTS, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
@KINDS
def test_generate_appends_in_place_to_one_ring(kind, model_type, changes, length):
    ours, stock = twins(model_type, **changes)
    with Calls() as calls:
        actual = generate(ours, tokens(length=length), cache_implementation=kind)
    assert_same_generation(actual, generate(stock, tokens(length=length)))
    assert calls.attention == ["prefill"] * 2 + ["append"] * 12
    assert [slots for _, slots in calls.rings] == [WINDOW]


@pytest.mark.parametrize("switch", [hf.enable, by_name])
@KINDS
def test_a_callers_cache_keeps_its_layers_and_is_read_by_the_decode_kernels(kind, switch):
    ours, _ = twins(switch=switch)
    cache = CACHES[kind](ours.config)
    classes = list(map(type, cache.layers))
    with Calls() as calls:
        generate(ours, tokens(), **{CACHE: cache})
    assert calls.attention == ["prefill"] * 2 + ["read"] * 12
    assert list(map(type, cache.layers)) == classes


@KINDS
@torch.no_grad()
def test_a_step_copies_no_layer(kind):
    ours, _ = twins(sliding_window=8)
    cache = decoded(ours, kind)
    with Calls() as calls:
        run(ours, cache, 11, *range(12, 39))
    assert calls.attention == ["append"] * 54
    assert calls.largest == 2 * 10 * 64  # q


@KINDS
@torch.no_grad()
def test_chunks_of_every_size_and_a_full_layer_that_grows(kind, monkeypatch):
    monkeypatch.setattr(layers, "SPARE_SLOTS", 2)
    ours, stock = twins()
    cache = hf.in_place(CACHES[kind](ours.config, 39))
    with Calls() as calls:
        assert_same(run(ours, cache, 0, 2, 3, 4, 5, 6, 15, 16, 33, 34, 37, 39), uncached(stock, 0, 39))
    assert calls.attention.count("prefill") == 4  # the first chunk, and the one of 17 tokens


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("second", ["ours", "stock"])
@KINDS
def test_a_second_turn_from_the_returned_cache(kind, second, duplicate):
    def two_turns(model, then, **options):
        first = generate(model, tokens(), attention_mask=PADDING["left"], **options)
        ids = torch.cat([first.sequences, tokens(length=8)], dim=1)
        mask = torch.cat([PADDING["left"], torch.ones_like(ids[:, :7]), PADDING["holes"][:, :8]], dim=1)
        return generate(then, ids, attention_mask=mask, **{CACHE: duplicate(cache_of(first))})

    ours, stock = twins()
    options = {"cache_implementation": kind, **({"max_cache_len": 39} if kind == "static" else {})}
    assert_same_generation(two_turns(ours, ours if second == "ours" else stock, **options), two_turns(stock, stock))


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 5}, {"assistant_model": None}])
def test_decoding_that_rolls_back(options):
    ours, stock = twins()
    if "assistant_model" in options:
        options = {"assistant_model": hf.enable(stock_model(seed=1))}
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0.0
    ids = tokens(1, 23) % 3 + 1
    with Calls() as calls:
        actual = generate(ours, ids, max_new_tokens=12, **options)
    assert_same_generation(actual, generate(stock, ids, max_new_tokens=12))
    assert {"append", "read"} <= set(calls.attention)


@KINDS
def test_gradients_of_a_forward_that_continues_a_cache(kind):
    ours, stock = twins()
    reference = DynamicCache(config=stock.config)
    with torch.no_grad():
        run(stock, reference, 0, 11)
    for model, cache in ((ours, decoded(ours, kind)), (stock, reference)):
        run(model, cache, 11, 14).square().mean().backward()
    assert_same(gradients(ours), gradients(stock))


@torch.no_grad()
def test_a_dynamic_cache_shows_stocks_tensors_and_never_writes_them():
    ours, stock = twins()
    cache, reference = decoded(ours, "dynamic"), DynamicCache(config=stock.config)
    run(stock, reference, 0, 11)
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    seen = [(layer.keys, layer.values) for layer in cache.layers]
    run(ours, fork, 11, 12, 13)
    ours(tokens(length=5), **{CACHE: cache})
    assert_same(run(ours, fork, 13, 14), uncached(stock, 13, 14))
    assert_same(seen, [(layer.keys, layer.values) for layer in reference.layers])


@KINDS
@torch.no_grad()
def test_attention_weights_and_4d_masks_between_steps(kind):
    ours, stock = twins()
    cache = decoded(ours, kind)
    with Calls() as calls:
        weighed = run(ours, cache, 11, 12, 14, output_attentions=True)
        embeds = ours.model.embed_tokens(tokens(length=2))
        masks = create_masks_for_generate(stock.config, embeds, HOLES[:, :16], cache)
        masked = ours(tokens(length=39)[:, 14:16], attention_mask=masks, **{CACHE: cache}).logits
    assert calls.attention == []
    assert_same(torch.cat([weighed, masked, run(ours, cache, 16, 17)], dim=1), uncached(stock, 11, 17))


def test_a_cache_leaves_inference_mode_and_autocast():
    ours, stock = twins()
    with torch.inference_mode():
        cache = decoded(ours, "dynamic")
    with torch.no_grad():
        assert_same(run(ours, cache, 11, 12, 13), uncached(stock, 11, 13))
        with torch.autocast(DEVICE.type, torch.float16):
            cache = decoded(ours, "dynamic")
        torch.testing.assert_close(run(ours, cache, 11, 12, 13), uncached(stock, 11, 13), rtol=0, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 5}])
@pytest.mark.parametrize(("switch", "kind"), [(hf.enable, "dynamic"), (hf.enable, "static"), (by_name, "dynamic")])
def test_autocast(switch, kind, options):
    ours, stock = twins(switch=switch)
    with torch.autocast(DEVICE.type, torch.float16):
        actual = generate(ours, tokens(), cache_implementation=kind, **options)
    exact = stock(actual.sequences).logits[:, 12:-1]
    torch.testing.assert_close(torch.stack(actual.logits, dim=1), exact, rtol=0, atol=0.01)


@pytest.mark.parametrize("new", [1, 3])
@torch.no_grad()
def test_a_full_static_cache_is_an_error(new):
    ours = twins()[0].cpu()  # on a GPU, a failed assertion ends the CUDA context
    cache = cache_of(generate(ours, tokens().cpu(), cache_implementation="static"))
    with pytest.raises(RuntimeError, match="the static cache is full"):
        ours(tokens(length=new).cpu(), **{CACHE: cache})
    assert [int(layer.get_seq_length()) for layer in cache.layers] == [19, 19]
    with pytest.raises(RuntimeError, match="cannot be cropped"):
        cache.layers[1].crop(-2)


@torch.no_grad()
def test_in_place_refuses_what_it_cannot_convert():
    ours, _ = twins()
    used = StaticCache(ours.config, 32)
    ours(tokens(), **{CACHE: used})
    with pytest.raises(ValueError, match="to be empty"):
        hf.in_place(used)
    with pytest.raises(ValueError, match="knows its layers"):
        hf.in_place(DynamicCache())
    with pytest.raises(TypeError, match="got tuple"):
        hf.in_place(())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_forward_makes_the_same_cache_in_inference_only():
    ours, _ = twins()
    assert not isinstance(cache_of(ours(tokens())).layers[1], layers.InPlaceLayer)
    with torch.no_grad():
        assert isinstance(cache_of(ours(tokens(), past_key_values=None)).layers[1], layers.RingLayer)
        assert cache_of(ours(tokens(), use_cache=False)) is None
        ours.set_attn_implementation("eager")
        for output in (ours(tokens()), generate(ours, tokens())):
            assert not isinstance(cache_of(output).layers[1], layers.InPlaceLayer)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_and_its_gradients_are_as_accurate_as_stocks(dtype, shape):
    x, weight, dout = torch.randn(*shape, 40) + 1, torch.randn(40), torch.randn(*shape, 40)

    def results(model, dtype_there):
        norm, h = model.model.norm, x.to(dtype).to(DEVICE, dtype_there).requires_grad_()
        norm.weight = torch.nn.Parameter(weight.to(dtype).to(h))
        out = norm(h)
        assert out.dtype == dtype_there
        return torch.cat([y.flatten() for y in (out, *torch.autograd.grad(out, (h, norm.weight), dout.to(h)))])

    ours, stock = twins()
    exact = results(stock, torch.float64)
    assert (results(ours, dtype) - exact).norm() <= 2 * (results(stock, dtype) - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_residual_multiplier_is_not_rounded(dtype):
    layer = twins(residual_multiplier=0.22)[0].model.layers[0].to(dtype)
    branch = torch.randn(2, 100, 40).exp().to(DEVICE, dtype)
    layer.self_attn.forward, layer.mlp.forward = lambda **_: (branch, None), torch.zeros_like
    assert abs((layer(torch.zeros_like(branch)).double() / branch).mean() / 0.22 - 1) < 2e-4


@KINDS
def test_a_step_has_at_most_half_of_stocks_ops(kind):
    stock = step.stock_model(DEVICE.type)
    ours = step.step_ops(hf.enable(copy.deepcopy(stock)), cache_implementation=kind)
    assert ours["attention_with_kvcache"] == 24
    assert ours.total() <= step.step_ops(stock).total() / 2


@KINDS
def test_the_cache_takes_at_most_27_percent_of_an_unwindowed_one(kind):
    model = step.stock_model(DEVICE.type, num_hidden_layers=4)  # one period of the default layer types
    assert model.config.layer_types * 6 == type(model.config)().layer_types
    assert 0.25 < step.cache_share(hf.enable(model), cache_implementation=kind) <= 0.27
