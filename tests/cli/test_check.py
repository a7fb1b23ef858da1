"""`check`."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import granite_swa_kernels
from granite_swa_kernels import oracle
from granite_swa_kernels.backends.declaration import broken
from granite_swa_kernels.cli import calls
from granite_swa_kernels.cli.backend_log import Use
from granite_swa_kernels.cli.calls import Layer
from granite_swa_kernels.cli.check import command, parts, timings, training, verify
from granite_swa_kernels.cli.check.report import Outcome, described, report
from granite_swa_kernels.cli.check.size import Size
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.cli.workers import Failure, Workers, _serve

PACKAGE = Path(granite_swa_kernels.__file__).parent
ON_A_CPU = Size.of(torch.device("cpu"), quick=True)


def check(arguments, module="granite_swa_kernels", **environment):
    words = [sys.executable, "-m", module, "check", *arguments.split()]
    return subprocess.run(words, cwd=PACKAGE.parent, env=os.environ | environment, capture_output=True, text=True)


def rows(text):
    """Each part's result and backends."""
    table = re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", text, re.MULTILINE)[1:]
    return {part: (result, backends) for result, backends, names in table for part in names.split(", ")}


@pytest.fixture
def in_this_process(monkeypatch):
    """The parts run without a parent to send their notes to."""
    for module in (verify, training):
        monkeypatch.setattr(module, "note", lambda use: None)


def test_a_hung_or_dead_part_costs_one_line_and_a_cpu_checks_no_kernel(tmp_path):
    arguments = "--only hangs dies ring graph crowded timings --timeout 10"
    done = check(arguments, "tests.cli.damaged", CUDA_VISIBLE_DEVICES="", MARK=str(tmp_path / "mark"))
    assert done.returncode == 1, done.stderr
    assert rows(done.stdout) == {
        "hangs": ("FAILED", ""),
        "dies": ("FAILED", ""),
        "ring": ("passed", "eager"),
        "crowded": ("passed", ""),
        "graph": ("skipped: it needs a GPU", ""),
    }
    assert "\n- **hangs** FAILED: `no result within 10 s`." in done.stdout
    assert "\n- **dies** FAILED: `its process crashed`." in done.stdout
    assert "NO KERNEL is checked or timed" in done.stdout
    assert re.search(r"^\[ 5/5\] ", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_check_that_is_stopped_leaves_no_process(number, tmp_path):
    """It runs as an installed command does, in a folder whose files its workers must not import."""
    (tmp_path / "random.py").write_text("raise SystemExit('imported from the working folder')")
    words = [sys.executable, Path(__file__).with_name("damaged.py"), "check", "--only", "rope", "--only", "hangs"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.path.relpath(PACKAGE.parent, tmp_path)}
    options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.PIPE, "start_new_session": True, "bufsize": 0}
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as run:
        assert any(re.match(rb"\[ 1/2\] rope +passed", line) for line in run.stderr)
        (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)
        try:
            said = run.communicate(timeout=60)[1]  # which waits for every process that has the pipe
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            raise
    expected = (130, b"granite-swa check: interrupted\n") if number == signal.SIGINT else (-number, b"")
    assert (run.returncode, said) == expected


def test_a_worker_whose_command_has_gone_ends_quietly():
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    ours.close()
    (worker := context.Process(target=_serve, args=(theirs,))).start()
    worker.join()
    assert worker.exitcode == 0


def test_a_timeout_that_is_too_long_is_called_so(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--timeout", "inf"])
    assert "--timeout: must be less than a million seconds, got 'inf'" in capsys.readouterr().err


def test_a_check_of_nothing_does_not_pass(monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_DISABLE", "triton")
    with pytest.raises(SystemExit, match=r"nothing to do\. The kernels are not timed, since they do not run here"):
        main(["check", "--only", "timings"])


def test_an_unknown_word_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_DISABLE", "hoper")
    for name in ("check", "info"):
        with pytest.raises(SystemExit, match=f"granite-swa {name}: GRANITE_SWA_DISABLE holds 'hoper'"):
            main([name])


@pytest.mark.parametrize(
    ("name", "repeatable", "error", "message"),
    [
        ("out", False, 1e-6, "out differs between run 1 and run 3"),
        ("dq", True, 1e-6, "dq differs between run 1 and run 3"),
        ("dq", False, 1e-6, None),
        ("dq", False, 1.0, "wrong"),
        ("dq", False, torch.nan, "wrong"),
    ],
)
def test_one_bad_run_among_the_repeats_is_found(name, repeatable, error, message, monkeypatch):
    monkeypatch.setattr(verify, "watch", lambda run: (run(), {Use("hopper", "backward", False, repeatable)}))
    errors, checked = iter([0, 0, error, 1e-7, 0]), []

    def run():
        return {name: torch.zeros(3) + next(errors)}

    def hold(results):
        checked.append(results[name].max().item())
        assert checked[-1] < 1e-3, "wrong"

    if message:
        with pytest.raises(AssertionError, match=message):
            verify.verify(run, hold, repeats=4)
    else:
        verify.verify(run, hold, repeats=4)
        assert checked == [0, pytest.approx(error)]


@pytest.mark.parametrize("fault", ["scale", "sinks"])
def test_generate_fails_if_a_decode_step_is_wrong(fault, in_this_process, monkeypatch):
    from granite_swa_kernels.backends.eager import launch

    kvcache = launch.kvcache

    def wrong(problem, *results):
        changes = {"scale": 0.8 * problem.scale} if fault == "scale" else {"sinks": None}
        kvcache(problem._replace(**changes), *results)

    monkeypatch.setattr(launch, "kvcache", wrong)
    with pytest.raises(AssertionError, match="logits are off"):
        parts.PARTS["generate"](ON_A_CPU)


def test_the_invariant_part_fails_without_the_option(in_this_process, monkeypatch):
    parts.PARTS["window-invariant"](ON_A_CPU)
    monkeypatch.setattr(calls, "attention_with_kvcache", without_invariance)
    with pytest.raises(AssertionError, match="give different bits"):
        parts.PARTS["window-invariant"](ON_A_CPU)


def without_invariance(**arguments):
    return granite_swa_kernels.attention_with_kvcache(**arguments | {"batch_invariant": False})


def test_a_compile_error_is_named_by_its_innermost_cause():
    outer = RuntimeError("at 3:4:\n    merge(x)\n    ^")
    outer.__cause__ = TypeError("at 1:0:\n^\nno such layout")
    assert "(TypeError: no such layout)" in str(broken("its kernel does not compile", outer))


def test_the_report_names_no_path_or_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7.lab.example")
    reason = "OSError: /home/ann lee/.triton/x.so: bad | `a`\non node-7.lab.example ('/tmp/ann lee', ~/b) in window/d64"
    outcomes = {"full": Outcome(Failure(reason), {Use("cuda", "kvcache")}, frozenset({"cuda"}))}
    text = report({"CUDA extension": "not loadable (/opt/ann/_C.so)"}, "", outcomes, "", frozenset({"torch"}))
    assert "`OSError: PATH: bad / 'a' on HOST (PATH, PATH) in window/d64`" in text
    assert "not loadable (PATH)" in text
    assert "export GRANITE_SWA_DISABLE=cuda,torch\n" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("['gcc', '-L/home/ann lee/lib', '-I/home/ann/inc", "['gcc', PATH, 'PATH"),  # as when Triton has no Python.h
        ("/data/run (ann)/x.so: bad, and /home/ann,lee/x, too", "PATH: bad, and PATH, too"),
        ("q / k in window/d128/16bit", "q / k in window/d128/16bit"),
    ],
)
def test_paths_of_other_forms(text, expected):
    assert described(text) == expected


def test_the_report_takes_the_fastest_of_torchs_kernels_that_ran():
    window, full, decode = timings.WORKS
    times = {
        window: {"ours": 500.0, "FlashAttention-2": 2000.0, "FlexAttention": 1500.0},
        full: {"ours": 1000.0, "FlashAttention-2": 900.0, "cuDNN": Failure("no kernel")},
    }
    text = report({}, "", {}, times, frozenset())
    assert "| 500 us | 1,500 us, FlexAttention | 3.00x |" in text
    assert "| 1,000 us | 900 us, FlashAttention-2 | 0.90x |" in text
    assert text.startswith("## granite-swa check: passed")
    text = report({}, "", {}, times | {decode: {"ours": Failure("hung"), "cuDNN": Failure("hung")}}, frozenset())
    assert "| FAILED: `hung` | none ran |" in text
    assert text.startswith("## granite-swa check: FAILED")


@pytest.mark.gpu
@pytest.mark.core
def test_the_kernels_pass(sized):
    chosen = ["generate", "window", "graph"]
    done = check(f"--quick --timeout 900 --only {' '.join(chosen)} timings")
    assert done.returncode == 0, done.stdout + done.stderr
    found = rows(done.stdout)
    assert [found[part][0] for part in chosen] == ["passed"] * 3
    assert not any("eager" in backends for _, backends in found.values())
    assert sized("not timed, since the device is simulated", " us | ") in done.stdout
    assert sized(False, True) == bool(re.search(r"\d (us|ms|s)\b", done.stdout + done.stderr))
    assert socket.gethostname() not in done.stdout
    assert str(PACKAGE.parent) not in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("part", "symptom"),
    [("sign", "the rotated q is off by"), pytest.param("sinks", "out: largest error", marks=pytest.mark.slow)],
)
def test_a_broken_kernel_fails_and_the_report_gives_the_way_round(part, symptom):
    done = check(f"--quick --timeout 900 --only {part} timings", "tests.cli.damaged")
    culprit = "hopper" if (part, torch.cuda.get_device_capability()) == ("sinks", (9, 0)) else "triton"
    assert done.returncode == 1, done.stderr
    assert re.search(rf"\*\*{part}\*\* FAILED: .*{symptom} .* does not fail without `{culprit}`", done.stdout)
    assert f"\nexport GRANITE_SWA_DISABLE={culprit}\n" in done.stdout
    assert "not timed, since a part failed" in done.stdout


@pytest.mark.gpu
@pytest.mark.slow
def test_the_quick_parts_launch_every_kernel(recorded, in_this_process):
    """Those that the backends' source launches, but for torch's sinks, which `auto` does not need on sm_90."""
    if recorded is None or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the launches of a simulated sm_90")
    source = "".join(path.read_text() for path in PACKAGE.glob("backends/**/*.py") if path.parent.name != "torch")
    kernels = set(re.findall(r"@(?:triton|gluon)\.jit.*\ndef (\w+)", source))
    kernels &= set(re.findall(r"launch\(\s*(?:\w+\.)?(\w+?)(?:_kernel)?,", source))
    assert len(kernels) >= 19
    for part in parts.QUICK.values():
        part(Size.of(torch.device("cuda"), quick=True))
    assert kernels - {launch.name for launch in recorded.launches} == set()


@pytest.mark.gpu
def test_workers_time_each_kernel_that_runs(monkeypatch):
    monkeypatch.setattr(timings, "WORKS", [work := timings.Work(2, 1, 70)])
    with Workers(1, timeout=900, preload=[command.__name__]) as workers:
        times = command._time(workers)[work]
    ran = {kernel for kernel, result in times.items() if not isinstance(result, Failure) and result > 0}
    assert times.keys() == {"ours", "FlashAttention-2", "cuDNN"}
    assert ran >= {"ours", "FlashAttention-2"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("work", "kernel"),
    [
        pytest.param(work, kernel, marks=marks, id=f"{work}, {kernel}")
        for work in (timings.Work(1, 200, 200, 128), timings.Work(1, 70, 70), timings.Work(2, 1, 70))
        for kernel in work.kernels
        for marks in [{"cuDNN": pytest.mark.real_gpu("cuDNN"), "FlashAttention-2": ()}.get(kernel, pytest.mark.slow)]
    ],
)
def test_what_is_timed_is_that_attention_and_can_be_captured(work, kernel):
    q, k, v, sinks, dout = Layer("cuda").inputs((work.batch, work.queries), (work.batch, work.keys))
    torch.manual_seed(0)
    results = dict(zip(("out", "dq", "dk", "dv"), timings.step(work, kernel)(), strict=False))
    oracle.check(results, q, k, v, sinks if kernel == "ours" else None, dout=dout, window=work.window)
    assert len(results) == (1 if work.queries == 1 else 4)
    assert timings.microseconds(timings.Timed(work, kernel)) > 0
