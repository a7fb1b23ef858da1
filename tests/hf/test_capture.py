"""Graphs beside failures and other threads, what they keep alive, and that the stand-in for them can fail."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench import replay as benchmark
from granite_swa_kernels import hf
from granite_swa_kernels.hf import capture, replay, snapshot, step

from .stand_in_cuda import StaleError
from .test_replay import CHANGES, REPLAYED, REPLAYS, after, compare, generate
from .tiny import CACHE, DEVICE, assert_same_generation, tokens, twins


@pytest.fixture
def cuda(graphs):
    return graphs.cuda or pytest.skip("needs the stand-in")


def in_each_step(monkeypatch, action):
    forward = step.Step.forward
    monkeypatch.setattr(step.Step, "forward", lambda self: (action(self), forward(self))[1])


def draw(graphs):
    return torch.rand(1, device=DEVICE) if graphs.cuda is None else graphs.cuda.default_generators[0].draw()


def test_the_stand_in_shows_a_host_value_that_was_baked_in(cuda, monkeypatch):
    in_each_step(monkeypatch, lambda self: self._length.fill_(self._cache.get_seq_length()))
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        compare(*twins())


def test_the_stand_in_shows_a_stale_pointer(cuda, monkeypatch):
    monkeypatch.setattr(snapshot._SameTensor, "__init__", lambda *_: None)
    monkeypatch.setattr(snapshot.Snapshot, "changed", lambda _: False)
    ours, _ = twins()
    with pytest.raises(StaleError):
        generate(ours, **after(8, lambda: CHANGES["new data"](ours)))


def test_only_the_capture_has_a_side_stream_and_nothing_waits_for_the_device(graphs, monkeypatch):
    seen, cuda = [], capture.cuda
    in_each_step(monkeypatch, lambda _: seen.append((cuda.current_stream() == own, cuda.is_current_stream_capturing())))
    for name in ("synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, None)
    monkeypatch.setattr(gc, "collect", None)
    own = cuda.current_stream()
    generate(twins()[0])
    monkeypatch.undo()
    assert (seen, cuda.current_stream(), gc.isenabled()) == ([(True, False), (False, True)], own, True)


def test_a_graph_waits_for_the_one_that_had_its_pool(cuda):
    ours, _ = twins()
    generate(ours)
    with cuda.stream(other := cuda.Stream()):
        generate(ours)
    assert other.waited_for == [cuda.default_stream]


def _out_of_memory(_):
    if capture.cuda.is_current_stream_capturing():
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("fault", [lambda step: step.token.sum().item(), _out_of_memory], ids=["read", "memory"])
def test_a_capture_that_fails_leaves_nothing_behind(fault, graphs, monkeypatch):
    (ours, stock), own = twins(), capture.cuda.current_stream()
    with monkeypatch.context() as patch:
        in_each_step(patch, fault)
        for _ in range(replay.MOST_FAILURES):
            with pytest.warns(UserWarning, match="decodes without a CUDA graph"):
                compare(ours, stock, do_sample=True)
            assert "the capture failed" in hf.decode_path(ours)
    draw(graphs)
    assert (capture.cuda.current_stream(), gc.isenabled(), graphs.replay) == (own, True, 0)
    compare(ours, stock, do_sample=True)
    assert hf.decode_path(ours).endswith(REPLAYED if fault is _out_of_memory else "keep failing")
    compare(*twins(), do_sample=True)
    assert graphs.replay >= REPLAYS


def test_an_interrupted_capture_ends(graphs, monkeypatch):
    def interrupt(step):
        if capture.cuda.is_current_stream_capturing():
            step.token.add_(0)
            raise KeyboardInterrupt

    ours, stock = twins()
    with monkeypatch.context() as patch:
        in_each_step(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate(ours, do_sample=True)
    compare(ours, stock, do_sample=True)
    assert graphs.replay == REPLAYS


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1}], ids=["greedy", "sampling"])
def test_threads_generate_at_once(options, graphs, monkeypatch):
    """Each draws a random number at every step, while the others may be capturing."""
    monkeypatch.setattr(capture, "PATIENCE", 30)
    (ours, stock), start = twins(), threading.Barrier(3)
    prompts = [tokens(), tokens(1, 5), tokens(3, 9)]
    if graphs.cuda is not None:
        graphs.cuda.while_beginning = lambda: threading.Event().wait(0.05)
    processors = [lambda ids, scores: (draw(graphs), scores)[1]] if options else []

    def run(ids):
        start.wait()
        return [generate(ours, ids, logits_processor=processors, **options) for _ in range(2)]

    with ThreadPoolExecutor(3) as pool:
        for ids, outputs in zip(prompts, pool.map(run, prompts), strict=True):
            for output in outputs:
                assert_same_generation(output, generate(stock, ids))
    assert (graphs.capture_end, ours._compiled_call_impl) == (6, None)


def test_any_thread_may_draw_while_a_capture_is_under_way(graphs, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        in_each_step(monkeypatch, lambda _: pool.submit(draw, graphs).result())
        compare(*twins())
    assert graphs.replay == REPLAYS


def test_with_no_free_stream_the_step_runs_uncaptured(cuda, graphs):
    ours, stock = twins()
    capture._idle(ours.device).clear()
    compare(ours, stock)
    assert (graphs.capture_end, hf.decode_path(ours)) == (0, "not replayed: no graph yet")


def test_a_capture_waits_out_a_thread_that_samples(graphs, monkeypatch):
    monkeypatch.setattr(capture, "MARKS_GENERATOR", True)
    monkeypatch.setattr(capture, "PATIENCE", 0)
    (ours, stock), stuck, free, captures = twins(), threading.Event(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        stall = after(1, lambda: (stuck.set(), free.wait(30)))
        other = pool.submit(generate, ours, do_sample=True, max_new_tokens=2, **stall)
        assert stuck.wait(30)
        release = after(15, lambda: (captures.append(graphs.capture_end), free.set(), other.result()))
        compare(ours, stock, max_new_tokens=24, **release)
    assert (captures[0], hf.decode_path(ours)) == (0, REPLAYED)


def test_the_traceback_of_a_call_that_sampled_holds_up_no_capture(graphs):
    ours, stock = twins()
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(generate, ours, do_sample=True, **after(1, lambda: 1 / 0)).exception()
        compare(ours, stock)
    assert (type(error), graphs.replay) == (ZeroDivisionError, REPLAYS)


def test_a_generate_inside_another(graphs):
    ours, stock = twins()
    inner = after(8, lambda: compare(ours, stock, tokens(1, 5), do_sample=True, top_k=1))
    assert_same_generation(generate(ours, do_sample=True, top_k=1, **inner), generate(stock))
    assert graphs.replay == 2 * REPLAYS


def test_calls_share_one_pool_and_everything_goes_with_the_model(cuda):
    ours, _ = twins()
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            slots = weakref.ref(getattr(generate(ours), CACHE).layers[0]._slots.keys.untyped_storage())
            assert (slots(), len(cuda.graphs), len(cuda.used_pools)) == (None, 1, 1)
        weight = weakref.ref(ours.lm_head.weight.untyped_storage())
        del ours
        assert (weight(), len(cuda.graphs), len(capture._idle(DEVICE))) == (None, 0, capture.LANES)
    finally:
        gc.enable()


def test_a_larger_batch_lets_the_smaller_ones_pool_go(cuda):
    ours, _ = twins()
    for batch, pools in ((2, 1), (3, 2), (1, 2), (3, 2)):
        generate(ours, tokens(batch))
        assert (len(cuda.graphs), len(cuda.used_pools)) == (1, pools)


def test_the_benchmark_times_the_host_and_whole_calls(graphs):
    ours, _ = twins()
    assert min(benchmark.call_milliseconds(ours, 2, 5, 12)) > 0
    assert graphs.replay == 4 * REPLAYS
    times = benchmark.host_microseconds(hf.enable(benchmark.stock_model("cpu")), 1, steps=12)
    assert 0 < times["Before the launch"] < times["A step"]


@pytest.mark.gpu
def test_gpu_memory_stays_level_between_calls_and_returns_with_the_model(graphs):
    def left_by_a_model():
        ours, reserved = twins()[0], []
        for _ in range(5):
            generate(ours)
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[2] == reserved[4]
        del ours
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    gc.collect()  # what earlier tests left
    assert left_by_a_model() == left_by_a_model()  # cuBLAS keeps a workspace for each stream
    assert graphs.replay == 10 * REPLAYS


@pytest.mark.gpu
def test_the_callers_stream_and_freed_cublas_workspaces(graphs):
    ours, stock = twins()
    # An earlier torch may keep the workspace in a pool that an earlier test released, as docs/generation.md says.
    clear = torch._C._cuda_clearCublasWorkspaces if torch.__version__ >= "2.14" else lambda: None
    free = after(8, lambda: (clear(), torch.cuda.empty_cache()))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        compare(ours, stock, **free)
    assert graphs.replay == REPLAYS


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu(graphs):
    compare(*(model.to("cuda:1") for model in twins()), tokens().to("cuda:1"), do_sample=True)
    assert (graphs.replay, torch.cuda.current_device()) == (REPLAYS, 0)
