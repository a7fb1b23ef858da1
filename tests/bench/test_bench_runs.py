"""A run survives its failures, and its file becomes tables and plots."""

import importlib
import json
import os
import re
import sys
import time
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from bench import machine, report, results, runner, simulator, tables, timing, worker
from bench.__main__ import ROOT, main
from bench.cases import MODELS, Case, Unsupported
from bench.implementations import Implementation
from bench.process import Process
from bench.suites import Job

HEADER = {"command": "python -m bench", "date": "2000-01-01", "commit": "abc", "dtype": "bfloat16", "versions": {}}


def job(names, length=8192, suite="headline", kind="time"):
    roles = {"auto": "ours", "alone": "bare"}
    rows = [(Implementation(name, roles.get(name, "peer"), print), p) for name in names for p in ("forward", "both")]
    return Job(suite, Case(kind, MODELS["2b"], "dense", 4, length, 128, "cuda"), rows)


def test_process_survives_a_crash_and_a_hang():
    process = Process({"BENCH_TEST": "set"})
    try:
        assert process.call(60, os._exit, 3) == {"status": "crashed", "note": "the process ended with exit code 3"}
        assert process.call(0.1, time.sleep, 600)["status"] == "timed out"
        assert process.call(60, partial(dict, status="ok")) == {"status": "ok"}
    finally:
        process.stop()
    assert not process.running


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Unsupported("why"), "unsupported"),
        (RuntimeError("backend='triton' cannot run this call: why"), "unsupported"),
        (ImportError("why"), "missing"),
        (torch.OutOfMemoryError("why"), "out of memory"),
        (KeyError("why"), "failed"),
    ],
)
def test_errors_become_rows(error, status):
    def fail():
        raise error

    row = worker.guarded("cpu", fail)
    assert (row["status"], "why" in row["note"], "traceback" in row) == (status, True, status == "failed")


def test_a_broken_context_is_a_crash(monkeypatch):
    def synchronize(device):
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr(timing, "synchronize", synchronize)
    row = worker.guarded("cuda", dict)
    assert (row["status"], row["note"]) == ("crashed", "RuntimeError: illegal memory access")


class Scripted(Process):
    """An implementation's name is the status that it ends with, at length 256 only."""

    def call(self, timeout, guarded, device, function, *arguments):
        if function in (worker.release, machine.ceilings):
            return {}
        case, implementation = arguments[:2]
        self.calls.append((function, case.kind, case.length, implementation.name, self.environment))
        if implementation.name == "auto" or case.length != 256:
            return {"status": "ok", "us": 1.0}
        return {"status": implementation.name, "note": "scripted"}


def run_scripted(monkeypatch, path, jobs, workers, budget=600):
    monkeypatch.setattr(runner, "Process", Scripted)
    monkeypatch.setattr(Scripted, "calls", [], raising=False)
    runner.Runner(results.Results(path), "cuda", budget, 60, workers, 1).run(jobs)
    return json.loads(path.read_text())


@pytest.mark.parametrize("workers", [1, 3])
def test_failures_cost_only_their_own_rows(monkeypatch, tmp_path, workers):
    jobs = [job(["crashed", "missing", "failed", "auto"], 256), job(["crashed", "missing", "auto"])]
    run = run_scripted(monkeypatch, tmp_path / "run.json", jobs, workers)
    found = {}
    for row in run["rows"]:
        found.setdefault((row["length"], row["impl"]), []).append(row["status"])
    assert found == {
        (256, "crashed"): ["crashed", "skipped"],
        (256, "missing"): ["missing"],
        (256, "failed"): ["failed", "failed"],
        (256, "auto"): ["ok", "ok"],
        (8192, "crashed"): ["ok", "ok"],
        (8192, "auto"): ["ok", "ok"],
    }
    assert run["not_run"] == 0


def test_a_hang_is_waited_for_once(monkeypatch, tmp_path):
    run = run_scripted(monkeypatch, tmp_path / "run.json", [job(["timed out"], 256), job(["timed out", "auto"])], 1)
    assert [row["status"] for row in run["rows"]] == ["timed out", "skipped", "skipped", "skipped", "ok", "ok"]


def test_first_calls_get_empty_caches_and_no_warming(monkeypatch, tmp_path):
    run_scripted(monkeypatch, tmp_path / "run.json", [job(["auto", "peer"], kind="first-call"), job(["auto"])], 2)
    first = [call for call in Scripted.calls if call[1] == "first-call"]
    assert [call[0] for call in first] == [worker.measure] * 4
    assert len({call[-1]["TRITON_CACHE_DIR"] for call in Scripted.calls}) == 3


def test_a_spent_budget_leaves_a_valid_file(monkeypatch, tmp_path):
    run = run_scripted(monkeypatch, tmp_path / "run.json", [job(["auto"])], 2, budget=0)
    assert (run["rows"], run["not_run"]) == ([], 2)


def write(path, outcomes, lengths=(8192,), **header):
    header = HEADER | {"hardware": {"name": "A GPU"}, "ceilings": {"gb_per_s": 3000, "tflops": 800}} | header
    run = results.Results(path, **header)
    for length in lengths:
        planned = job(outcomes, length, "headline" if length == 8192 else "lengths")
        for implementation, pass_ in planned.rows[::2]:
            status, *times = outcomes[implementation.name]
            fields = {"status": status, "note": "why"} | dict(
                zip(("us", "python_us"), filter(None, times), strict=False)
            )
            run.add(results.new_row(planned, implementation, pass_) | fields)
    return path


def test_ratios_and_merging(tmp_path):
    first = {"auto": ("ok", 999), "peer": ("ok", 400), "alone": ("ok", 300), "cheat": ("wrong", 1)}
    files = [
        write(tmp_path / "a.json", first),
        write(tmp_path / "b.json", {"auto": ("ok", 200), "peer": ("missing", 0)}),
    ]
    rows = {row["impl"]: row for row in results.load(files)["A GPU"]}
    assert (rows["auto"]["vs_peer"], rows["auto"]["vs_any"]) == (2, 1.5)
    assert rows["auto"]["of_floor"] == pytest.approx(12368 * 32768 / 3e12 / 200e-6)
    assert "vs_peer" not in rows["cheat"]


def test_each_clock_has_its_own_fastest_peer(tmp_path):
    outcomes = {"auto": ("ok", 200, 900), "alone": ("ok", 300, 600), "peer": ("ok", 400, 450), "x": ("wrong", 1, 1)}
    rows = results.load([write(tmp_path / "a.json", outcomes)])["A GPU"]
    headings, _, cells = ([cell.strip() for cell in line.split("|")] for line in tables.summary(rows).splitlines())
    line = dict(zip(headings, cells, strict=True))
    assert [line[x] for x in ("Ours", "Fastest peer", "vs any")] == ["200 us", "300 us alone", "1.50x"]
    assert [line[x] for x in ("From Python", "Fastest from Python", "vs any from Python")] == [
        "900 us",
        "450 us peer",
        "0.50x",
    ]
    assert "**0.50x**" in tables.overview(rows)


def test_another_method_is_never_mixed_into_a_ratio(tmp_path):
    files = [
        write(tmp_path / "a.json", {"auto": ("ok", 200), "alone": ("ok", 300)}),
        write(tmp_path / "b.json", {"auto": ("ok", 100), "alone": ("ok", 400)}, method="replays"),
    ]
    ratios = {device: rows[0]["vs_any"] for device, rows in results.load(files).items()}
    assert ratios == {"A GPU": 1.5, "A GPU, replays": 4}


def test_report_rewrites_only_its_section(tmp_path):
    pytest.importorskip("matplotlib")
    page = tmp_path / "performance.md"
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    outcomes = {"auto": ("ok", 200), "peer": ("ok", 400), "alone": ("ok", 100), "x": ("failed", 0)}
    file = write(tmp_path / "a.json", outcomes, (8192, 256), commit=report.END)
    assert main(["report", str(file), "--page", str(page)]) == 0
    text = page.read_text()
    assert text.startswith(f"before\n{report.BEGIN}\n")
    assert text.partition(report.END)[2] == "\nafter\n"
    assert ("stale" in text, "100 us alone" in text, "**0.50x**" in text) == (False, True, True)
    assert [plot.name in text for plot in tmp_path.glob("*.png")] == [True]


def test_the_docs_say_what_the_results_hold(tmp_path):
    pytest.importorskip("matplotlib")
    page, text = tmp_path / "performance.md", (ROOT / "docs" / "performance.md").read_text()
    page.write_text(text)
    devices = results.load([ROOT / "bench" / "results" / f"h100-{name}.json" for name in ("peers", "replays")])
    report.write_docs(devices, page)
    assert page.read_text() == text
    rows = devices["NVIDIA H100 80GB HBM3"]
    window, full = (x["vs_any"] for x in rows if (x["suite"], x["pass"], x["impl"]) == ("headline", "both", "auto"))
    readme = (ROOT / "README.md").read_text()
    assert (f"| {window:.1f}x |" in readme, f"({full:.2f}x) |" in readme) == (True, True)


@pytest.mark.parametrize("path", sorted((ROOT / "bench" / "results").glob("*.json")), ids=lambda path: path.name)
def test_every_row_of_a_stored_result_is_printed(path, capsys):
    assert main(["report", "--print", str(path)]) == 0
    text = capsys.readouterr().out
    assert all(tables.duration(row["us"]) in text for row in json.loads(path.read_text())["rows"] if "us" in row)


def test_counts_find_the_simulator_by_themselves(monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if "ptxsim" not in folder])
    monkeypatch.delitem(sys.modules, "ptxsim", raising=False)
    monkeypatch.setattr(importlib, "import_module", lambda name: SimpleNamespace(device=lambda _: find_spec(name)))
    assert simulator.h100().origin == str(ROOT / "tools" / "ptxsim" / "ptxsim" / "__init__.py")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--window 0", "must be a positive integer"),
        ("--device cpu --suite wide", "no suite wide on cpu"),
        ("--suite train --pass forward", "leave no row"),
        ("report {tmp}/absent.json", "absent.json"),
        ("report {tmp}/page.md", "is not JSON"),
        ("report {tmp}/deep.json", "is not JSON"),
        ("report {tmp}/large.json", "too large"),
        ("report {tmp}/a.json --page {tmp}/page.md", "needs the line"),
    ],
)
def test_bad_input(arguments, message, tmp_path, capsys):
    write(tmp_path / "a.json", {"auto": ("ok", 200)})
    (tmp_path / "page.md").write_text("no markers")
    (tmp_path / "deep.json").write_text("[" * 10**6)
    (tmp_path / "large.json").touch()
    os.truncate(tmp_path / "large.json", results.MOST_BYTES + 1)
    with pytest.raises(SystemExit):
        main([word.format(tmp=tmp_path) for word in arguments.split()])
    assert message in capsys.readouterr().err


def test_a_whole_run(tmp_path, capsys):
    path = tmp_path / "run.json"
    arguments = "--device cpu --suite headline --length 40 --batch 1 --window full --impl auto torch-cpu --rounds 1"
    assert main([*arguments.split(), "--commit", "abc", "--output", str(path)]) == 0
    run = json.loads(path.read_text())
    assert (run["commit"], run["command"]) == ("abc", f"python -m bench {arguments}")
    assert [(row["status"], "us" in row) for row in run["rows"]] == [("ok", True)] * 6
    assert "Fastest peer" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_whole_run_on_a_device_keeps_times_only_from_a_real_one(tmp_path, capsys):
    path, real = tmp_path / "run.json", not machine.simulated("cuda")
    arguments = "--suite headline decode --model 2b-group --length 70 --batch 1 --window 128 --pass both step"
    arguments += " --impl auto torch-flash --rounds 1 --workers 1"
    assert main([*arguments.split(), "--output", str(path)]) == 0
    run = json.loads(path.read_text())
    assert [(row["status"], bool(timing.TIMES & row.keys())) for row in run["rows"]] == [("ok", real)] * 4
    assert bool(run["ceilings"]) == bool(re.search(r"\d [um]?s\b.*\|", capsys.readouterr().out)) == real


@pytest.mark.gpu
def test_every_call_of_the_host_benchmark_runs(monkeypatch):
    from bench import host

    monkeypatch.setattr(host, "TOKENS", 16)
    for name, runs in host.calls().items():
        assert all(run() is not None for run in runs if run), name
