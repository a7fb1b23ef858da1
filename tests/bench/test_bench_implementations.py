"""The adapters compute the right function, and the check notices when one does not."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from bench import check, memory, rope, timing
from bench.attention import AttentionWork
from bench.cases import Case, Model, Unsupported
from bench.changing import ChangingWork
from bench.implementations import IMPLEMENTATIONS, Implementation, cudnn_graphs, fold, libraries
from bench.libraries import LibraryWork
from bench.model import ModelWork
from granite_swa_kernels import apply_rope

TINY = Model("tiny", 4, 2, 16, layers=2, full_layers=1, mlp=32, vocabulary=64)


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(timing, "once", lambda run, device: (run(), 1.0)[1])


def case(layout="dense", window=32, kind="time", length=200):
    return Case(kind, TINY, layout, 3, length, window, "cpu")


def measure(work, implementation, pass_):
    return work.measure(IMPLEMENTATIONS.get(implementation, implementation), pass_, 1)


@pytest.mark.parametrize("name", ["auto", "flash-api", "sdpa", "transformers"])
@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_adapters_pass(name, layout):
    work = AttentionWork(case(layout, kind="stack"))
    assert [measure(work, name, p)["status"] for p in ("inference", "forward", "backward", "both")] == ["ok"] * 4


@pytest.mark.parametrize("kind", ["host", "first-call"])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_other_clocks_check_too(kind, pass_):
    work = AttentionWork(case(kind=kind, length=8))
    assert measure(work, "auto", pass_)["status"] == "ok"
    assert measure(work, altered(lambda attend, *x: 2 * attend(*x)), pass_)["status"] == "wrong"


@pytest.mark.parametrize("name", ["torch-cpu", "torch-cpu-bare"])
def test_folded_sinks_are_exact(name):
    assert measure(AttentionWork(case(window=None)), name, "both")["status"] == "ok"


def altered(change):
    def build(case):
        attend = libraries.ours(case, "eager")
        return lambda *inputs: change(attend, *inputs)

    return Implementation("altered", "peer", build, compiles=False)


@pytest.mark.parametrize("kind", ["time", "host"])
def test_a_chain_feeds_each_layer_the_last_and_reports_one(kind, monkeypatch):
    calls, gradients = [], []

    def logged(attend, q, *others):
        calls.append((q, out := attend(q, *others)))
        others[2].register_hook(gradients.append)
        return out

    def clock(run, device, rounds):
        calls.clear(), gradients.clear(), run()
        return {"us": 120.0, "low": 60.0, "high": 240.0, "samples": 1}

    monkeypatch.setattr(timing, "host_time" if kind == "host" else "device_time", clock)
    monkeypatch.setattr(timing, "python_time", lambda *_: {"python_us": 360.0})
    row = measure(AttentionWork(case(kind=kind, length=40)), altered(logged), "chain")
    assert row == {"status": "ok", "us": 10, "low": 5, "high": 20, "samples": 1} | (
        {"python_us": 30} if kind == "time" else {}
    )
    assert [q is out for (_, out), (q, _) in itertools.pairwise(calls)] == [True] * 11
    assert len(gradients) == 12


def test_a_changing_length_is_new_at_each_call_of_each_pass():
    seen, work = [], ChangingWork(case(kind="changing", length=40))
    logged = altered(lambda attend, q, *others: (seen.append((q.shape[1], q.is_contiguous())), attend(q, *others))[1])
    assert [measure(work, logged, pass_)["status"] for pass_ in ("inference", "both")] == ["ok"] * 2
    assert seen == [(length, True) for length in (20, *range(39, 34, -1), 20, *range(34, 29, -1))]
    assert measure(work, "auto", "chain")["status"] == "ok"


def test_a_changing_length_is_checked_at_another_length():
    work = ChangingWork(case(kind="changing", length=40))
    only_at_40 = altered(lambda attend, q, *others: attend(q, *others) * q.shape[1] / 40)
    assert measure(work, only_at_40, "forward")["status"] == "wrong"
    assert measure(ChangingWork(case(window=None, kind="changing", length=40)), "sdpa", "both")["status"] == "ok"


@pytest.mark.parametrize("name", ["cudnn", "flex", "sdpa", "transformers"])
def test_a_changing_length_refuses_masks_and_plans_for_one(name):
    with pytest.raises(Unsupported, match="one length"):
        measure(ChangingWork(case(kind="changing", length=40)), name, "forward")


def leak(attend, q, k, v, sinks):
    """The right output, and a gradient for a key that no probe sees."""
    stray = k[0, 100].sum()
    return attend(q, k, v, sinks) + (stray - stray.detach())


@pytest.mark.parametrize(
    ("change", "pass_", "named"),
    [
        (lambda attend, q, k, v, s: attend(q, k, v, s - 0.01), "forward", "out"),
        (lambda attend, q, k, v, s: libraries.ours(case(window=33), "eager")(q, k, v, s), "forward", "out"),
        (lambda attend, *x: attend(*x).index_fill(1, torch.tensor(100), torch.nan), "forward", "not finite"),
        (lambda attend, q, k, v, s: attend(q, k, v, 2 * s - s.detach()), "backward", "dsinks"),
        (leak, "backward", "dk is not zero"),
    ],
)
def test_check_catches(change, pass_, named):
    row = measure(AttentionWork(case()), altered(change), pass_)
    assert row["status"] == "wrong"
    assert named in row["note"]


@pytest.mark.parametrize("length", [1, 100, 131072])
@pytest.mark.parametrize("window", [128, None])
def test_probes_share_no_keys_and_reach_the_end(length, window):
    probes = check.probes(Case("time", TINY, "dense", 1, length, window, "cpu"))
    assert probes[0][0].stop == length
    assert all(not set(a) & set(b) for (_, a), (_, b) in itertools.combinations(probes, 2))


@pytest.mark.parametrize("pass_", ["train", "prefill", "decode"])
def test_model_rows(pass_):
    work = ModelWork(case(kind="model", length=48))
    for name in ("auto", "by-name", "static-cache", "eager", "transformers"):
        row = measure(work, name, pass_)
        assert row["status"] == "ok", name
    work.warm(IMPLEMENTATIONS["eager"], pass_)
    wrong = altered(lambda attend, q, k, v, sinks: attend(q, k, v, sinks - 1))
    assert measure(work, Implementation("altered", "peer", wrong.build, decodes=True), pass_)["status"] == "wrong"


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_model_rows_on_other_batches_notice_a_leak(layout):
    work = ModelWork(case(layout, kind="model", length=48))
    assert [measure(work, name, "train")["status"] for name in ("auto", "by-name", "transformers")] == ["ok"] * 3
    work.inputs = {}
    assert measure(work, "auto", "train")["status"] == "wrong"


@pytest.mark.parametrize(
    ("pass_", "library"), [("pipeline", "tokenizers"), ("batching", "transformers"), ("lora", "peft"), ("sft", "trl")]
)
def test_library_rows(pass_, library):
    pytest.importorskip(library)
    row = measure(LibraryWork(case("packed" if pass_ == "sft" else "dense", kind="library", length=48)), "auto", pass_)
    assert (row["status"], row["samples"]) == ("ok", 1)


def test_library_rows_notice_other_tokens():
    work = LibraryWork(case(kind="library", length=48))
    assert work._check_tokens(lambda prompts, steps: [[1, 2, 3, 4]])["status"] == "wrong"


def test_eager_is_not_run_where_its_scores_would_not_fit():
    with pytest.raises(Unsupported, match="GB of host memory"):
        measure(ModelWork(case(kind="model", length=2**20)), "transformers", "train")


def test_peak_memory_on_a_cpu():
    def run():
        first = torch.ones(10**6)
        del first
        return torch.ones(10**6) + torch.ones(10**6)

    assert memory.peak(run, "cpu") == {"peak_mb": 12.0}


@pytest.mark.parametrize("pass_", ["inference", "both"])
def test_rope_rows(pass_, monkeypatch):
    work = rope.RopeWork(case(kind="rope"))
    assert [measure(work, name, pass_)["status"] for name in ("auto", "by-name", "transformers")] == ["ok"] * 3
    layers = [work._layer(IMPLEMENTATIONS[name], 32)(*work.inputs) for name in ("auto", "transformers")]
    torch.testing.assert_close(*layers)
    assert not torch.allclose(layers[0], libraries.ours(work.case, "auto")(*work.inputs), atol=1e-2)
    monkeypatch.setattr(rope, "apply_rope", lambda q, k, cos, sin: apply_rope(q, k, cos, -sin))
    assert [measure(work, name, pass_)["status"] for name in ("auto", "by-name")] == ["wrong", "ok"]


def test_fold_kernels_match_torch(kernels, device, half):
    from bench.implementations import fold_kernels

    out, dout = torch.randn(2, 2, 45, 3, 64, dtype=half)
    lse, sinks = 3 * torch.randn(2, 45, 3).transpose(1, 2), torch.tensor([-1.0, 0.5, 4.0])
    copies = [x.to(device, copy=True) for x in (out, lse, sinks)]
    fold.fold(out, lse, sinks)
    fold_kernels.fold(*copies)
    torch.testing.assert_close([x.cpu() for x in copies], [out, lse, sinks])
    found = fold_kernels.sink_gradient(*(x.to(device) for x in (out, dout, lse, sinks)))
    torch.testing.assert_close(found.cpu(), fold.sink_gradient(out, dout, lse, sinks))


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_cudnn_accepts_the_graphs(layout, monkeypatch):
    pytest.importorskip("cudnn")
    described = {}

    def run(graphs, operation, **tensors):
        described[operation] = graphs.describe(operation, tensors, handle=0, sm_version=90)

    monkeypatch.setattr(cudnn_graphs.Graphs, "run", run)
    AttentionWork(case(layout, kind="count")).warm(IMPLEMENTATIONS["cudnn"], "both")
    assert list(described) == ["sdpa", "sdpa_backward"]
    assert bool(described["sdpa"][1]) == (layout == "packed")


@pytest.mark.parametrize("ahead", [True, False])
def test_device_time_queues_calls_behind_a_rest(monkeypatch, ahead):
    log = []
    event = SimpleNamespace(record=lambda: log.append("event"), query=lambda: not ahead, elapsed_time=lambda end: 5.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: log.append("rest"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=8))
    row = timing.device_time(lambda: log.append("call"), "meta", rounds=3)
    assert (row["us"], row["samples"], "host_bound" in row) == (5000, 6, not ahead)
    assert log[-10:] == ["wait", "rest", "event", *["event", "call", "event"] * 2, "wait"]


@pytest.mark.parametrize(("host", "device", "from_python"), [(100, 300, 305), (300, 100, 305), (1, 10000, 10001)])
def test_from_python_the_slower_side_counts_and_in_host_time_the_host(monkeypatch, host, device, from_python):
    """A stand-in queue, in microseconds: the device starts a call once it is issued and the last has ended."""
    at = SimpleNamespace(host=0, device=0)

    def run():
        at.host += host
        at.device = max(at.device, at.host) + device

    monkeypatch.setattr(timing, "once", lambda run, _: (host + device) / 1e6)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: at.host / 1e6))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: setattr(at, "host", max(at.host, at.device)))
    assert timing.python_time(run, "cuda", 3)["python_us"] == pytest.approx(from_python, rel=1e-3)
    assert timing.host_time(run, "cuda", 3)["us"] == host
    assert timing.python_time(run, "cpu", 3) == {}
