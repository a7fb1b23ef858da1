"""An offloaded cache, whose layers travel on two streams."""

import collections

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from granite_swa_kernels import hf
from granite_swa_kernels.hf import layer, offloading

from .tiny import CACHE, PADDING, assert_same, assert_same_generation, by_name, generate, tokens, twins, wrapper

LAYERS = {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention"] * 2}
KINDS = pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])


class Stream:
    """Counts, for each stream, how much of its work is done before this one's next."""

    current = None

    def __init__(self):
        self.done = collections.Counter()

    def wait_stream(self, other):
        self.done |= other.done

    def work(self):
        self.done[self] += 1
        return self, self.done[self]

    def follows(self, work):
        return self.done[work[0]] >= work[1]

    def __enter__(self):
        self.before, Stream.current = Stream.current, self

    def __exit__(self, *error):
        Stream.current = self.before


class Watch:
    """Notes each use of a layer that may overlap its previous use, and each fetch into memory that is still read."""

    def __init__(self, monkeypatch):
        self.races, self.overlaps, self.fetches = [], 0, []
        self.last, self.away, self.reads = {}, set(), []
        Stream.current = default = Stream()
        monkeypatch.setattr(torch, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "default_stream", lambda device: default)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream.current)
        monkeypatch.setattr(CacheLayerMixin, "offload", lambda x: self.offload(x))
        monkeypatch.setattr(CacheLayerMixin, "prefetch", lambda x: self.prefetch(x))
        for owner, name, note in [
            (CacheLayerMixin, "reorder_cache", self.reorder),
            *((layer, name, self.attend) for name in ("attention", "attention_with_kvcache", "_stock_eager")),
        ]:
            monkeypatch.setattr(owner, name, self.noted(getattr(owner, name), note))

    @staticmethod
    def noted(function, note):
        return lambda *args, **kwargs: note(args[0]) or function(*args, **kwargs)

    def use(self, cached, what):
        if cached in self.last and not Stream.current.follows(self.last[cached]):
            self.races.append(what)
        self.last[cached] = Stream.current.work()
        return self.last[cached]

    def offload(self, cached):
        """It directly follows the layer's update."""
        self.reads.append(self.use(cached, "update"))
        self.away.add(cached)

    def prefetch(self, cached):
        if cached in self.away:
            self.races += ["reuse"] * (not all(map(Stream.current.follows, self.reads)))
            self.fetches.append(self.use(cached, "prefetch"))
            self.away.remove(cached)

    def reorder(self, cached):
        if cached in self.away:  # the host waits for the indices
            self.reads = [work for work in self.reads if not Stream.current.follows(work)]
        elif cached in self.last:  # not one that stays on the device
            self.reads.append(self.use(cached, "reorder"))

    def attend(self, _):
        self.reads.append(Stream.current.work())
        self.overlaps += not all(map(Stream.current.follows, self.fetches))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize(("switch", "default"), [(hf.enable, True), (hf.enable, False), (by_name, True)])
@KINDS
def test_the_streams_are_in_order_and_still_overlap(kind, switch, default, options, monkeypatch):
    ours, stock = (model.cpu() for model in twins(switch=switch, **LAYERS))
    expected, watch = generate(stock, tokens().cpu(), **options), Watch(monkeypatch)
    with Stream.current if default else Stream():
        assert_same_generation(generate(ours, tokens().cpu(), cache_implementation=kind, **options), expected)
    assert watch.races == []
    assert watch.overlaps == len(watch.fetches) > 10


@pytest.mark.parametrize("switch", [hf.enable, by_name])
@pytest.mark.parametrize("case", ["one-layer", "4d-mask", "compiled", "unordered"])
@torch.no_grad()
def test_a_callers_cache_on_another_stream(case, switch, monkeypatch):
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    ours = twins(switch=switch, **one if case == "one-layer" else {})[0].cpu()
    watch = Watch(monkeypatch)
    if case == "unordered":  # transformers' own order, to show that the watch sees its faults
        monkeypatch.setattr(offloading, "join", lambda cache, device: None)
    cache = DynamicCache(config=ours.config, offloading=True)
    if case == "compiled":
        torch.compiler.reset()
        cache.update = torch.compiler.disable(cache.update)  # so that the stand-ins are not traced
        monkeypatch.setattr(layer, "_attend", torch.compiler.disable(layer._attend))
        ours.compile(backend="eager")
    with Stream():
        for length in (1, 2, 3):
            mask = torch.zeros(2, 1, 1, length) if case == "4d-mask" else None
            ours(tokens(length=1).cpu(), attention_mask=mask, **{CACHE: cache})
    assert watch.fetches
    assert bool(watch.races) == (case == "unordered")


@pytest.mark.gpu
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
