"""The adapters compute the right function, and the check notices when one does not."""

import itertools

import pytest
import torch

from bench import check, memory, rope
from bench.attention import AttentionWork
from bench.cases import Case, Unsupported
from bench.implementations import IMPLEMENTATIONS, Implementation, cudnn_graphs, libraries
from bench.libraries import LibraryWork
from bench.model import ModelWork
from granite_swa_kernels import apply_rope
from tests.bench.tiny import TINY, altered, case, measure

pytestmark = pytest.mark.usefixtures("no_clock")


@pytest.mark.parametrize("name", ["auto", "flash-api", "sdpa", "transformers"])
@pytest.mark.parametrize("layout", ["dense", "padded", "packed", "ragged"])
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
    for name in ("auto", "by-name", "static-cache", "no-replay", "eager", "transformers"):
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
