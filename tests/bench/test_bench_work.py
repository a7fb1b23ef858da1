"""The cases, their useful work, and the plan."""

import operator
import statistics
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from bench import results, suites
from bench.__main__ import ROOT
from bench.cases import MODELS, PASSES, Case
from bench.decode import DecodeWork
from bench.implementations import IMPLEMENTATIONS, flex
from bench.serving import ServingWork

LAYOUTS = ("dense", "padded", "packed")


def visible(case):
    """[B, S, S], from the documents alone."""
    rows, tokens = case.shape
    mask = torch.zeros(rows, tokens, tokens, dtype=torch.bool)
    for document in case.documents:
        row, start = divmod(document.start, tokens)
        for i in range(start, start + len(document)):
            mask[row, i, max(start, i - (case.window or tokens) + 1) : i + 1] = True
    return mask


def test_headline_work_a_token():
    window, full = (Case("time", MODELS["2b"], "dense", 4, 8192, w, "cuda") for w in (128, None))
    assert [window.work(p)[1] / window.tokens for p in ("forward", "backward", "both")] == [12368, 19536, 31904]
    assert window.work("forward")[0] / window.tokens == pytest.approx(1.31e6, rel=0.01)
    assert full.work("backward")[0] / full.tokens == pytest.approx(105e6, rel=0.01)
    assert Case("rope", MODELS["2b"], "dense", 4, 8192, 128, "cuda").work("both")[1] / 32768 == 31904 + 4 * 24 * 256
    stack = Case("stack", MODELS["2b"], "dense", 4, 8192, 128, "cuda")
    assert stack.work("both")[0] == 18 * window.work("both")[0] + 6 * full.work("both")[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [7, 500, None])
def test_flops_count_visible_pairs_only(layout, window):
    case = Case("time", MODELS["3b"], layout, 3, 101, window, "cpu")
    assert case.work("forward")[0] == 4 * 20 * 64 * visible(case).sum()
    assert case.segments[-1] == 303
    assert case.key_mask().sum() == case.tokens


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("window", "length"), [(128, 640), (300, 777), (None, 777)])
def test_block_mask_equals_torchs(layout, window, length):
    case = Case("time", MODELS["3b"], layout, 2, length, window, "cpu")
    ours, (rows, tokens) = flex.block_mask(case), case.shape
    b, i, j = torch.meshgrid(torch.arange(rows), torch.arange(tokens), torch.arange(tokens), indexing="ij")
    real = case.key_mask()
    assert torch.equal(ours.mask_mod(b, 0, i, j)[real], visible(case)[real])
    theirs = create_block_mask(ours.mask_mod, None if layout == "dense" else rows, None, tokens, tokens, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
        assert getattr(ours, name).dtype == torch.int32


def test_default_plan_starts_at_the_headline_and_repeats_no_row():
    jobs = suites.plan("cuda")
    assert [(j.case.batch, j.case.length, j.case.window) for j in jobs[:2]] == [(4, 8192, 128), (4, 8192, None)]
    rows = [(job.case, x.name, pass_) for job in jobs for x, pass_ in job.rows]
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_smoke_touches_every_suite_and_implementation(device):
    jobs = suites.plan(device, smoke=True)
    assert {job.suite for job in jobs} == {suite.name for suite in suites.SUITES[device]}
    names = {x.name for job in jobs for x, _ in job.rows}
    assert names >= {name for name, x in IMPLEMENTATIONS.items() if device in x.devices}


def test_the_training_suite_has_every_shape_of_the_docs():
    (replays,) = results.load([ROOT / "bench" / "results" / "h100-replays.json"]).values()
    planned = [results.new_row(job, *row) for job in suites.plan("cuda", ["training"]) for row in job.rows]
    work = operator.itemgetter(*results.WORK, "impl")
    assert set(map(work, replays)) <= set(map(work, planned))


def test_ragged_documents_have_the_median_and_a_long_tail():
    case = Case("time", MODELS["2b"], "ragged", 72, 300, None, "cpu")
    lengths = [len(document) for document in case.documents]
    assert (len(lengths), case.shape) == (72, (1, sum(lengths)))
    assert statistics.median(lengths) == pytest.approx(300, abs=1)
    assert sorted(lengths) != lengths
    assert max(lengths) > 2000


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_drawn_shapes_follow_their_seed_and_are_in_no_other_suite(device):
    first, again, other = ([job.case for job in suites.plan(device, ["drawn"], seed=seed)] for seed in (0, 0, 1))
    assert first == again
    assert len(first) == {"cuda": 12, "cpu": 6}[device]
    assert not set(first) & {*other, *(job.case for job in suites.plan(device) if job.suite != "drawn")}
    assert all(0 < case.tokens <= 2 * suites.BATCH_TOKENS[device] for case in first + other)


def test_selectors_replace_axes():
    (job,) = suites.plan("cuda", ["long"], windows=[None], lengths=[999], passes=["both"], implementations=["triton"])
    assert (job.case.window, job.case.length, job.case.batch) == (None, 999, 32)
    assert job.rows == [(IMPLEMENTATIONS["triton"], "both")]


@pytest.mark.parametrize(("window", "layout"), [(None, "dense"), (20, "dense"), (None, "fp8"), (20, "paged")])
def test_decode_rows_are_checked_and_timed(window, layout, monkeypatch):
    work = DecodeWork(Case("cache", MODELS["3b"], layout, 2, 70, window, "cpu"))
    rows = [("auto", "step"), ("auto", "chunk"), ("auto", "call")]
    rows += [(name, "step") for name in ("torch-cpu", "torch-cpu-bare", "sdpa", "transformers") if layout == "dense"]
    assert [work.measure(IMPLEMENTATIONS[name], pass_, 1)["status"] for name, pass_ in rows] == ["ok"] * len(rows)
    assert work.case.work("step") == (
        4 * 2 * (window or 70) * 20 * 64,
        2 * (window or 70) * (512 if layout == "fp8" else 2048),
    )
    monkeypatch.setattr("bench.decode.attention_with_kvcache", lambda q, *arguments, **options: q)
    assert work.measure(IMPLEMENTATIONS["auto"], "step", 1)["status"] == "wrong"


@pytest.mark.parametrize(("window", "layout"), [(None, "ragged"), (20, "skewed"), (None, "fp8"), (20, "paged")])
def test_serving_rows_are_checked_and_timed(window, layout, monkeypatch):
    work = ServingWork(Case("serving", MODELS["3b"], layout, 3, 70, window, "cpu"))
    assert [work.measure(IMPLEMENTATIONS["auto"], pass_, 1)["status"] for pass_ in PASSES["serving"]] == ["ok"] * 4
    assert work.case.work("single")[0] == 4 * sum(min(n, window or n) for n in work.lengths.tolist()) * 20 * 64
    monkeypatch.setattr("bench.serving.attention_with_kvcache", lambda q, *arguments, out, **options: out.copy_(q))
    assert work.measure(IMPLEMENTATIONS["auto"], "single", 1)["status"] == "wrong"


@pytest.mark.parametrize(("name", "role"), [("torch-cpu", "bare"), ("torch-cpu-bare", "peer")])
def test_a_decode_row_is_judged_by_the_function_that_its_role_names(name, role):
    work = DecodeWork(Case("cache", MODELS["3b"], "dense", 2, 70, None, "cpu"))
    assert work.measure(replace(IMPLEMENTATIONS[name], role=role), "step", 1)["status"] == "wrong"
