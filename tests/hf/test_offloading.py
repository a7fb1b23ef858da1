"""An offloaded cache, whose layers travel on two streams."""

import pickle

import pytest
import torch
from transformers import DynamicCache

from granite_swa_kernels import hf
from granite_swa_kernels.hf.attention import functions

from .test_replay import REPLAYED, compare
from .tiny import CACHE, PADDING, assert_same, assert_same_generation, by_name, generate, tokens, twins, wrapper

LAYERS = {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention"] * 2}
KINDS = pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("switch", "kind", "options"),
    [(hf.enable, "offloaded", {"num_beams": 2}), (hf.enable, "offloaded_static", {}), (by_name, "offloaded", {})],
)
def test_generate(switch, kind, options):
    ours, stock = twins(switch=switch)
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 3, **options}
    expected = generate(stock, tokens(), **options)
    assert_same_generation(generate(ours, tokens(), cache_implementation=kind, **options), expected)


@pytest.mark.parametrize(
    ("switch", "case"),
    [
        *((hf.enable, case) for case in ("plain", "one-layer", "4d-mask", "compiled")),
        pytest.param(by_name, "plain", marks=pytest.mark.core),
        (by_name, "4d-mask"),
    ],
)
@torch.no_grad()
def test_after_each_attention_the_two_streams_wait_for_each_other(switch, case, monkeypatch):
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (ours, _), own, events = twins(switch=switch, **one if case == "one-layer" else {}), torch.cuda.Stream(), []

    class Prefetching(torch.cuda.Stream):
        def wait_stream(self, other):
            events.extend(["waits"] * (other == own))
            super().wait_stream(other)

        def record_event(self, event=None):
            events.extend(["is waited for"] * (events[-1:] == ["waits"]))
            return super().record_event(event)

    def noted(function):
        return torch.compiler.disable(lambda *x: events.append("attention") or function(*x))

    for name in ("_attend", "_with_4d_mask"):
        monkeypatch.setattr(functions, name, noted(getattr(functions, name)))
    cache = DynamicCache(config=ours.config, offloading=True)
    cache.prefetch_stream = Prefetching()
    if case == "compiled":
        torch.compiler.reset()
        cache.update = torch.compiler.disable(cache.update)
        ours.compile(backend="eager")
    torch.cuda.synchronize()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("the host waits"))
    with torch.cuda.stream(own):
        for length in (1, 2, 3):
            mask = torch.zeros(2, 1, 1, length, device="cuda") if case == "4d-mask" else None
            ours(tokens(length=1), attention_mask=mask, **{CACHE: cache})
    joined, layers = ["attention", "waits", "is waited for"], len(cache.layers)
    first = ["attention", "the host waits"] if switch is by_name else joined
    assert events == first * layers + joined * 2 * layers


@pytest.mark.parametrize("model_type", ["gemma2", "mimo_v2_flash"])
@torch.no_grad()
def test_under_the_name_alone_models_that_pass_no_use_cache_join_the_streams_too(model_type, monkeypatch):
    ours, _ = twins(model_type, switch=by_name, mlp_layer_types=["dense"] * 2, num_key_value_heads=1)
    cache, joined = DynamicCache(config=ours.config, offloading=True), []
    monkeypatch.setattr(hf.cache, "join_streams", lambda cache, device: joined.append(cache))
    ours(tokens(length=1), **{CACHE: cache}), ours(tokens(length=1), **{CACHE: cache})
    assert joined == [cache] * 2


def test_a_model_that_ran_under_the_name_alone_still_pickles_compiles_and_replays(graphs):
    ours, stock = twins(switch=by_name)
    generate(ours, tokens(), max_new_tokens=2)
    compiled = torch.compile(pickle.loads(pickle.dumps(ours)), backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_same(compiled(tokens()).logits, stock(tokens()).logits)
    compare(hf.enable(ours), stock)
    assert hf.decode_path(ours) == REPLAYED


@pytest.mark.real_gpu("true concurrency")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("switch", [hf.enable, wrapper, by_name])
@KINDS
def test_the_logits_are_an_ordinary_caches_when_the_gpu_runs_behind(kind, switch, options):
    ours, _ = twins(switch=switch, **LAYERS)
    options = {"attention_mask": PADDING["left"], **options}
    expected = generate(ours, tokens(), **options)
    for part in ours.model.layers:
        part.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert_same(generate(ours, tokens(), cache_implementation=kind, **options).logits, expected.logits)
