"""`tune`: its workers, its search, its files and the command."""

import json
import os
import re
import shutil
import time
import warnings

import pytest
import torch

from granite_swa_kernels import oracle
from granite_swa_kernels.backends import device, registry, tables
from granite_swa_kernels.backends.registry import choices
from granite_swa_kernels.backends.tables import files
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.cli.tune import command, search, trial
from granite_swa_kernels.cli.tune.search import find_winners
from granite_swa_kernels.cli.workers import Failure, Workers

pytest.importorskip("triton")
WINDOW, FULL, DECODE = "window/d128/16bit", "full/d128/16bit", "decode/d128/16bit"


def misbehave(task):
    if task == "crash":
        os._exit(1)
    if task == "hang":
        time.sleep(1000)
    if task == "raise":
        raise ValueError("wrong result")
    return task.upper()


def test_workers_outlive_errors_crashes_and_hangs():
    with Workers(2, timeout=300, preload=["pytest", "granite_swa_kernels.cli.main"]) as workers:
        results = dict(workers.run(misbehave, ["a", "crash", "raise", "b"], time.monotonic() + 600))
    assert results == {
        "a": "A",
        "crash": Failure("its process crashed"),
        "raise": Failure("ValueError: wrong result"),
        "b": "B",
    }
    with Workers(1, timeout=1) as workers:
        results = list(workers.run(time.sleep, [1000, 1001], time.monotonic() + 600))
    assert results == [(1000, Failure("no result within 1 s")), (1001, Failure("no result within 1 s"))]


def test_workers_stop_at_the_deadline():
    with Workers(1, timeout=1000) as workers:
        assert list(workers.run(time.sleep, [1000], time.monotonic() + 0.2)) == []


class Scripted:
    """Stands in for the workers, with times given by a function."""

    def __init__(self, microseconds):
        self.microseconds = microseconds

    def run(self, function, tasks, deadline, alone=False):
        return [(task, None if function is trial.warm else self.microseconds(task)) for task in tasks]


def winners(microseconds, seconds=1000, name=WINDOW):
    return dict(find_winners([name], tables.shipped(90), 90, Scripted(microseconds), time.monotonic() + seconds))


def test_search_takes_the_fastest_that_is_right(capsys):
    wrong, best = choices(WINDOW, 90)["triton.forward"][1:3]

    def microseconds(task):
        if task.backend != "triton":
            return 5.0 if task.backend == "hopper" and task.which == "backward" else 50.0
        if task.entry["triton.forward"] == wrong:
            return Failure("out is wrong")
        return 10.0 if task.entry["triton.forward"] == best else 20.0

    entry = winners(microseconds)[WINDOW]
    assert (entry["triton.forward"], entry["forward"], entry["backward"]) == (best, "triton", "hopper")
    assert "out is wrong" in capsys.readouterr().out


def test_search_turns_off_a_backend_that_fails():
    entry = winners(lambda task: Failure("hang") if task.backend != "triton" else 1.0)[WINDOW]
    assert entry["forward"] == entry["backward"] == "triton"
    assert not any(key.startswith("hopper.") for key in entry)


def test_search_times_torch_beside_ours():
    entry = winners(lambda task: 1.0 if (task.backend, task.which) == ("torch", "backward") else 2.0, name=FULL)[FULL]
    assert entry["backward"] == "torch"


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_a_trial_of_torch_skips_the_layouts_that_it_refuses(which, kernels, runner, monkeypatch):
    if runner == "interpreter":
        pytest.skip("trials run in bfloat16")
    monkeypatch.setitem(trial.CHECKED, "full", (1, 70, 70))
    monkeypatch.setitem(trial.TIMED, "full", (1, 70, 70))
    checked, check = [], oracle.check
    monkeypatch.setattr(oracle, "check", lambda *x, **y: checked.append("cu_seqlens_q" in y) or check(*x, **y))
    trial.measure(trial.Trial(FULL, "torch", which, tables.table(device.current().capability)[FULL]))
    assert checked == [False, True]


@pytest.mark.parametrize(("result", "winner"), [(1.0, "cuda"), (3.0, "triton"), (Failure("not built"), "triton")])
def test_search_chooses_the_decode_backend(result, winner):
    entry = winners(lambda task: result if task.backend == "cuda" else 2.0, name=DECODE)[DECODE]
    assert entry["kvcache"] == winner
    assert {"triton.kvcache", "triton.chunk"} <= entry.keys()


def test_search_saves_nothing_undecided():
    assert winners(lambda task: 1.0, seconds=0) == {}
    assert winners(lambda task: Failure("out of memory")) == {}


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_TUNED", str(tmp_path))
    tables.table.cache_clear()
    path = files.user_path(90)
    files.write(path, {WINDOW: {"forward": "triton", "triton.dq": choices(WINDOW, 90)["triton.dq"][-1]}}, 90, "a GPU")
    yield path
    tables.table.cache_clear()


def test_a_saved_table_overrides_only_what_it_names(tuned):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table, shipped = tables.table(90), tables.shipped(90)
    assert table[WINDOW] == shipped[WINDOW] | {"forward": "triton", "triton.dq": choices(WINDOW, 90)["triton.dq"][-1]}
    assert table[FULL] == shipped[FULL]


def test_a_table_saved_by_another_editor_still_opens(tuned):
    expected = files.read_tuned(tuned, 90)
    text = json.dumps(json.loads(tuned.read_text()), indent=4).replace("\n", "\r\n")
    tuned.write_bytes(text.encode("utf-8-sig"))
    assert files.read_tuned(tuned, 90) == expected != {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text + " " * 2**20, "larger than 1048576 bytes"),
        (lambda text: "[" * 10**6, "nested deeper"),
        (lambda text: text.replace('"classes": {', '"classes": {"full/d64/16bit": 3, '), "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"triton": "3', '"triton": "2'), "Triton 2"),
        (lambda text: text.replace('"capability": 90', '"capability": 80'), "sm_80"),
        (lambda text: text.replace('"ROWS": ', '"ROWS": 9'), "does not offer triton.dq"),
        (lambda text: text.replace('"forward": "triton"', '"forward": "magic"'), "does not offer forward"),
    ],
)
def test_a_damaged_or_outdated_table_is_ignored_with_a_message(tuned, damage, message):
    tuned.write_text(damage(tuned.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert tables.table(90) == tables.shipped(90)


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_a_trial_checks_its_results(kernel_backend, runner, monkeypatch, which):
    if runner == "interpreter":
        pytest.skip("trials run in bfloat16")
    monkeypatch.setitem(trial.CHECKED, "window", (1, 70, 70))
    monkeypatch.setitem(trial.TIMED, "window", (1, 70, 70))
    task = trial.Trial(WINDOW, kernel_backend, which, tables.table(device.current().capability)[WINDOW])
    assert trial.measure(task) > 0
    monkeypatch.setattr(registry.DECLARED[kernel_backend].launchers(), which, lambda *arguments: None)
    with pytest.raises(AssertionError, match="largest error"):
        trial.measure(task)


def test_a_decode_trial_runs_the_forward_kernel_with_its_options(kernels, runner, monkeypatch):
    if runner == "interpreter":
        pytest.skip("trials run in bfloat16")
    table = tables.table(device.current().capability)
    monkeypatch.setitem(table, DECODE, table[DECODE])
    entry = table[DECODE] | {"triton.forward": {"ROWS": 16, "KEYS": 64, "UNKNOWN": 1}}
    with pytest.raises(TypeError, match="UNKNOWN"):
        trial.warm(trial.Trial(DECODE, "triton", "forward", entry, "triton.forward"))


def test_a_cache_trial_checks_its_results(cache_backend, runner, monkeypatch):
    if runner == "interpreter" or cache_backend == "eager":
        pytest.skip("trials run kernels in bfloat16")
    monkeypatch.setitem(trial.TIMED, "decode", (1, 1, 70))
    task = trial.Trial(DECODE, cache_backend, "kvcache", tables.table(device.current().capability)[DECODE])
    assert trial.measure(task) > 0
    module = registry.DECLARED[cache_backend].launchers()
    kvcache = module.kvcache

    def on_a_copy(problem, *results):
        cache = problem.k_cache
        kvcache(problem._replace(k_cache=cache.new_empty(cache.shape).copy_(cache)), *results)

    monkeypatch.setattr(module, "kvcache", on_a_copy)
    with pytest.raises(AssertionError, match="does not hold the appended"):
        trial.measure(task)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_command_needs_a_gpu(tmp_path):
    with pytest.raises(SystemExit, match=r"GPU|Triton"):
        main(["tune", "--output", str(tmp_path / "new" / "table.json")])
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_the_command_checks_candidates_and_keeps_only_a_real_gpus_times(sized, tmp_path, monkeypatch, capsys):
    capability, path = device.current().capability, tmp_path / "table.json"
    tiles = tables.shipped(capability)[DECODE]["triton.kvcache"]
    offered = {"triton.kvcache": [tiles, tiles | {"UNKNOWN": 1}], "kvcache": ["triton"]}
    monkeypatch.setattr(search, "choices", lambda *_: offered)
    monkeypatch.setattr(command, "worker_count", lambda gpu_bytes: 1)
    status = main(["tune", "--classes", DECODE, "--output", str(path), "--timeout", "900", "--budget", "3000"])
    output = capsys.readouterr().out
    assert re.search(r"dropped  triton.kvcache .*UNKNOWN.*TypeError", output)
    assert re.search(sized(r"passed", r"\d us") + f"  triton.kvcache {re.escape(json.dumps(tiles))}", output)
    assert (status, path.exists(), " us " in output) == sized((1, False, False), (0, True, True))


@pytest.fixture
def run_tune(monkeypatch):
    """The command, with a search that decides one option, and a result that it trusts on any device."""
    monkeypatch.setattr(command, "simulated", lambda: False)
    monkeypatch.setattr(command, "find_winners", lambda *_: [("full/d64/16bit", {"forward": "torch"})])
    return lambda path: main(["tune", "--output", str(path)])


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["notes.txt", "config.json", "notes.txt/table.json", "."])
def test_the_command_leaves_other_files_alone(output, run_tune, tmp_path):
    contents = {"notes.txt": "some notes", "config.json": '{"layers": 24}'}
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=re.escape(str(tmp_path))):
        run_tune(tmp_path / output)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents


@pytest.mark.gpu
def test_the_command_keeps_what_it_does_not_decide_in_a_shipped_table(run_tune, tmp_path, monkeypatch):
    capability = device.current().capability
    expected = tables.shipped(capability)
    expected["full/d64/16bit"]["forward"] = "torch"
    monkeypatch.setattr(tables, "SHIPPED", shutil.copytree(tables.SHIPPED, tmp_path / "tables"))
    assert run_tune(tables.SHIPPED / f"sm_{capability}.json") == 0
    assert tables.shipped(capability) == expected
