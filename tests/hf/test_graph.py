"""Graphs beside failures and other threads, and what they keep alive."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import cuda

from bench import replay as benchmark
from granite_swa_kernels import hf
from granite_swa_kernels.hf.generation import graph, replay, step

from .test_replay import REPLAYED, REPLAYS, after, compare, generate
from .tiny import CACHE, DEVICE, assert_same_generation, tokens, twins

pytestmark = pytest.mark.gpu


def in_each_step(monkeypatch, action):
    forward = step.Step.forward
    monkeypatch.setattr(step.Step, "forward", lambda self: (action(self), forward(self))[1])


def draw():
    return torch.rand(1, device=DEVICE)


def test_these_tests_would_see_a_host_value_that_was_baked_in(graphs, monkeypatch):
    in_each_step(monkeypatch, lambda self: self._length.fill_(self._cache.get_seq_length()))
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        compare(*twins())


def test_only_the_capture_has_a_side_stream_and_the_allocator_keeps_its_cache(graphs, monkeypatch):
    seen, (ours, _), own = [], twins(), cuda.current_stream()
    in_each_step(monkeypatch, lambda _: seen.append((cuda.current_stream() == own, cuda.is_current_stream_capturing())))
    torch.empty(2**24, device=DEVICE)
    frees = cuda.memory_stats()["num_device_free"]
    generate(ours)
    assert (seen, cuda.current_stream(), gc.isenabled()) == ([(True, False), (False, True)], own, True)
    assert cuda.memory_stats()["num_device_free"] == frees


def _out_of_memory(_):
    if cuda.is_current_stream_capturing():
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.core
@pytest.mark.parametrize("fault", [lambda step: step.token.sum().item(), _out_of_memory], ids=["read", "memory"])
def test_a_capture_that_fails_leaves_nothing_behind(fault, graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_FAILURES", 2)
    (ours, stock), own = twins(), cuda.current_stream()
    with monkeypatch.context() as patch:
        in_each_step(patch, fault)
        for _ in range(replay.MOST_FAILURES):
            with pytest.warns(UserWarning, match="decodes without a CUDA graph"):
                compare(ours, stock, do_sample=True)
            assert "the capture failed" in hf.decode_path(ours)
    draw()
    assert (cuda.current_stream(), gc.isenabled(), graphs.replays) == (own, True, 0)
    compare(ours, stock, do_sample=True)
    assert hf.decode_path(ours).endswith(REPLAYED if fault is _out_of_memory else "keep failing")
    compare(*twins(), do_sample=True)
    assert graphs.replays >= REPLAYS


def test_an_interrupted_capture_ends(graphs, monkeypatch):
    def interrupt(step):
        if cuda.is_current_stream_capturing():
            step.token.add_(0)
            raise KeyboardInterrupt

    ours, stock = twins()
    with monkeypatch.context() as patch:
        in_each_step(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate(ours, do_sample=True)
    compare(ours, stock, do_sample=True)
    assert graphs.replays == REPLAYS


def test_threads_sample_at_once(graphs):
    """Each draws a random number at every step, while the others may be capturing."""
    (ours, stock), start = twins(), threading.Barrier(3)
    prompts, options = [tokens(), tokens(2, 5), tokens(2, 9)], {"do_sample": True, "top_k": 1}

    def run(ids):
        start.wait()
        return generate(ours, ids, **options)

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(run, prompts))
    for ids, output in zip(prompts, outputs, strict=True):
        assert_same_generation(output, generate(stock, ids))
    assert graphs.captures == (0 if graph.EARLY_TORCH else 3)


@pytest.mark.core
def test_another_thread_may_draw_at_any_moment(graphs, said):
    (ours, stock), done = twins(), threading.Event()

    def keep_drawing():
        while not done.wait(0.001):
            draw()

    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(keep_drawing)
        try:
            actual = generate(ours)
        finally:
            done.set()
        drawing.result()
    assert_same_generation(actual, generate(stock))
    assert graphs.replays == (0 if graph.EARLY_TORCH else REPLAYS)
    assert ["other threads" in line for line in said] == [True] * graph.EARLY_TORCH


def test_with_no_free_stream_the_step_runs_uncaptured(graphs, monkeypatch):
    monkeypatch.setattr(graph, "_idle", lambda device: [])
    ours, stock = twins()
    compare(ours, stock)
    assert (graphs.captures, "other calls are replaying" in hf.decode_path(ours)) == (0, True)


def test_a_call_that_raises_gives_up_its_graph_though_its_traceback_lives(graphs):
    ours, _ = twins()
    with pytest.raises(ZeroDivisionError) as caught:
        generate(ours, **after(8, lambda: 1 / 0))
    assert (caught.tb is not None, graphs.captures, len(graph._idle(ours.device))) == (True, 1, graph.MOST_GRAPHS)


def test_a_generate_inside_another(graphs):
    ours, stock = twins()
    inner = after(8, lambda: compare(ours, stock, tokens(1, 5), do_sample=True, top_k=1))
    assert_same_generation(generate(ours, do_sample=True, top_k=1, **inner), generate(stock))
    assert graphs.replays == 2 * REPLAYS


def pools():
    """Those that graphs hold."""
    cuda.empty_cache()
    return {tuple(segment["segment_pool_id"]) for segment in cuda.memory_snapshot()} - {(0, 0)}


def test_calls_share_one_pool_that_goes_with_the_model(graphs):
    gc.collect()  # what earlier tests left
    (ours, _), before, held = twins(), pools(), []
    gc.disable()
    try:
        for batch in (2, 2, 3, 1):
            slots = weakref.ref(getattr(generate(ours, tokens(batch)), CACHE).layers[0]._slots.keys.untyped_storage())
            assert slots() is None
            held.append(pools() - before)
        weight = weakref.ref(ours.lm_head.weight.untyped_storage())
        del ours
        assert weight() is None
    finally:
        gc.enable()
    if graph.EARLY_TORCH:  # one pool, for good
        assert held == [pools() - before] * 4
    else:  # a larger batch takes a new one
        assert (held[0] == held[1] != held[2] == held[3], list(map(len, held))) == (True, [1] * 4)
        assert pools() <= before


@pytest.mark.core
def test_the_callers_stream_and_freed_cublas_workspaces(graphs):
    """Inductor frees all workspaces when it records a graph. The first model's graph has made ours."""
    generate(twins()[0])
    (ours, stock), kept = twins(), []

    def free():
        kept.append(pools())
        torch._C._cuda_clearCublasWorkspaces()
        kept.append(pools())

    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        compare(ours, stock, tokens(3), **after(8, free))
    assert (graphs.replays, kept[1]) == (2 * REPLAYS, kept[0])


@pytest.mark.skipif(cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu(graphs):
    compare(*(model.to("cuda:1") for model in twins()), tokens().to("cuda:1"), do_sample=True)
    assert (graphs.replays, cuda.current_device()) == (REPLAYS, 0)


def test_the_benchmark_times_the_host_and_whole_calls(graphs):
    ours, _ = twins()
    assert min(benchmark.call_milliseconds(ours, 2, 5, 12, repeats=1)) > 0
    assert graphs.replays == 2 * REPLAYS
    times = benchmark.host_microseconds(hf.enable(ours), 2, steps=12, prompt=5)
    assert 0 < times["Before the launch"] < times["A step"]
