"""`granite-swa run`, each time in a process of its own."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

from granite_swa_kernels.cli import supervisor
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.cli.run import STARTUP
from tests.hf import tiny
from tests.hf.tiny import stock_model

RUN = ["-m", "granite_swa_kernels", "run"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(["site", str(Path(__file__).parents[2])]),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SUPERVISOR = [sys.executable, "-I", "-S", supervisor.__file__]
NOTHING = b"granite-swa run: nothing was enabled."
PROGRAM = """
import contextlib, io, json, os, sys
os.environ["HF_HOME"] = "chosen"
import neighbour, sitecustomize, huggingface_hub.constants, torch, transformers
from transformers import AutoConfig, AutoModelForCausalLM as Auto, GraniteSWAForCausalLM

def outcome(make):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        model = make()
    lines = [x.partition("granite-swa run: ")[2] for x in said.getvalue().splitlines() if "granite-swa run" in x]
    fused = any(c.__module__.startswith("granite_swa_kernels") for x in model.modules() for c in type(x).__mro__)
    return model.config._attn_implementation, fused, *lines

def multimodal():
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    model = make("gemma3", text_config=small, vision_config=vision, mm_tokens_per_image=4)
    assert model(torch.tensor([[1, 2, 3]])).logits.shape == (1, 3, 9)
    return model

def replaced():
    transformers.AttentionInterface.register("flex_attention", print)
    return load(attn_implementation="flex_attention")

small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9, "intermediate_size": 8}
small |= {"num_key_value_heads": 2, "head_dim": 8}
make = lambda *args, **changes: Auto.from_config(AutoConfig.for_model(*args, **changes))
load = lambda **options: Auto.from_pretrained("model", **options)
config = AutoConfig.from_pretrained("model")
cases = {
    "auto": load,
    "class": lambda: GraniteSWAForCausalLM.from_pretrained("model", output_loading_info=True)[0],
    "config": lambda: Auto.from_config(config),
    "config again": lambda: Auto.from_config(config),
    "constructor": lambda: GraniteSWAForCausalLM(AutoConfig.from_pretrained("model")),
    "wrapper": lambda: __import__("granite_swa_kernels").GraniteSWAForCausalLM.from_pretrained("model"),
    "by name": lambda: load(attn_implementation="granite_swa"),
    "eager": lambda: load(attn_implementation="eager"),
    "eager in the config": lambda: Auto.from_config(AutoConfig.from_pretrained("model", attn_implementation="eager")),
    "flex": lambda: load(attn_implementation="flex_attention"),
    "replaced flex": replaced,
    "eager without sinks": lambda: make("qwen3", **small, attn_implementation="eager"),
    "sdpa": lambda: make("qwen3", **small, attn_implementation="sdpa"),
    "unsupported": lambda: make("llama", **small),
    "head dim": lambda: make("qwen3", **small | {"head_dim": 4}),
    "head dim by name": lambda: make("qwen3", **small | {"head_dim": 4}, attn_implementation="granite_swa"),
    "bidirectional": lambda: make("gemma3_text", **small, use_bidirectional_attention=True),
    "multimodal": multimodal,
}
found = {name: outcome(case) for name, case in cases.items()}
found["keeps its config"] = Auto.from_config(config).config is config
found["flash is patched"] = hasattr(transformers.modeling_flash_attention_utils._lazy_imports, "__wrapped__")
found["rest"] = [sitecustomize.MINE, __name__, sys.argv[1:], huggingface_hub.constants.HF_HOME]
open(f"found{os.environ.get('RANK', '')}.json", "w").write(json.dumps(found))
sys.exit(int("RANK" not in os.environ) * 7)
"""


def expected_outcomes(keep):
    def left(name, attention, reason):
        return [attention, False, f"left {name}ForCausalLM on {attention}: {reason}"]

    def instead(attention):
        if keep:
            return left("GraniteSWA", attention, flag)
        return ["granite_swa", True, f"enabled GraniteSWAForCausalLM in place of {attention}"]

    flag = keep and "the program asks for it, and --keep-attention was given"
    enabled = ("auto", "class", "config", "config again", "constructor", "wrapper", "by name")
    own = "the program has registered its own function under that name"
    part = "left Gemma3TextModel on sdpa: it is a part of Gemma3ForConditionalGeneration, which builds its masks"
    return {
        **{key: ["granite_swa", True, "enabled GraniteSWAForCausalLM"] for key in enabled},
        **dict.fromkeys(("eager", "eager in the config"), instead("eager")),
        "flex": instead("flex_attention"),
        "replaced flex": left("GraniteSWA", "flex_attention", flag or own),
        "eager without sinks": left("Qwen3", "eager", flag or "the program asks for it, and the model has no sinks"),
        "sdpa": left("Qwen3", "sdpa", flag or "the program asks for it"),
        "unsupported": ["sdpa", False],
        "head dim": left("Qwen3", "sdpa", "the kernels take no head dim of 4"),
        "head dim by name": left("Qwen3", "eager", "the kernels take no head dim of 4"),
        "bidirectional": left("Gemma3", "sdpa", "use_bidirectional_attention is set"),
        "multimodal": ["sdpa", False, part],
        "keeps its config": True,
        "flash is patched": not keep,
    }


def start(*command, folder, **options):
    return subprocess.run([sys.executable, *command], cwd=folder, env=ENVIRONMENT, capture_output=True, **options)


@pytest.fixture
def folder(tmp_path):
    stock_model().save_pretrained(tmp_path / "model")
    (tmp_path / "my program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "status", "files"),
    [
        ([*RUN, "--", "my program.py"], 7, ["found"]),
        ([*RUN, "--keep-attention", "-m", "my program"], 7, ["found"]),
        pytest.param(
            [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
                *RUN,
                "my program.py",
            ],
            0,
            ["found0", "found1"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["script", "module that keeps its attention", "torchrun"],
)
def test_a_program_runs_unchanged(command, status, files, folder):
    arguments = ["-m", "--help", "--", "--keep-attention", "$(a b); 'c"]
    done = start(*command, *arguments, folder=folder)
    assert done.returncode == status, done.stderr.decode()
    assert NOTHING not in done.stderr
    expected = expected_outcomes("--keep-attention" in command) | {"rest": [True, "__main__", arguments, "chosen"]}
    for name in files:
        assert json.loads((folder / f"{name}.json").read_text()) == expected


def test_a_flash_attention_runs_on_our_functions(tmp_path):
    """Under two `run`s, with a script between them that replaces PYTHONPATH. Neither may report an idle run."""
    script = 'PYTHONPATH=$1 "$2" -m granite_swa_kernels run -m tests.cli.flash_program'
    done = start(*RUN, "sh", "-c", script, "sh", ENVIRONMENT["PYTHONPATH"], sys.executable, folder=tmp_path, text=True)
    assert done.returncode == 0, done.stderr
    said = [line.removeprefix("granite-swa run: ") for line in done.stderr.splitlines() if "granite-swa run" in line]
    assert said == [f"enabled {line}" for line in done.stdout.splitlines()] != []


def test_a_script_that_replaces_the_path_is_reported(tmp_path):
    script = 'PYTHONPATH=. "$1" -c "import sys; print(sys.meta_path)"'
    done = start(*RUN, "sh", "-c", script, "sh", sys.executable, folder=tmp_path)
    assert b"PathFinder" in done.stdout
    assert b"_WhenModelsLoad" not in done.stdout
    assert done.returncode == 0
    assert done.stderr.startswith(NOTHING)
    assert b"PYTHONPATH" in done.stderr


def test_a_missing_program_is_named(tmp_path):
    done = start(*RUN, "absent.py", folder=tmp_path, text=True)
    assert (done.returncode, done.stderr.strip()) == (
        1,
        "granite-swa run: 'absent.py' is neither a file nor a command on the PATH",
    )


def test_a_folder_does_not_hide_a_command(tmp_path):
    """As a clone of a project, beside its command."""
    (tmp_path / "echo").mkdir()
    assert start(*RUN, "echo", "ran", folder=tmp_path).stdout == b"ran\n"


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ('#!/bin/sh\necho "$1"', b"a b\n"),
        ("import sys; print(sys.argv[1])", b"a b\n"),
        ("#!/absent", b"train', or the interpreter on its first line"),
    ],
    ids=["shell", "python", "no interpreter"],
)
def test_an_executable_file(text, printed, tmp_path):
    (script := tmp_path / "train").write_text(text)
    script.chmod(0o700)
    done = start(*RUN, "train", "a b", folder=tmp_path)
    assert printed in done.stdout + done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_reaches_the_program_and_ends_the_run_as_it_does_the_program(number):
    command = [*SUPERVISOR, "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as run:
        os.write(run.stdin.fileno(), b"x")
        assert run.stdout.read(1) == b"x"
        run.send_signal(number)
        assert run.stdout.read() == b""  # which waits for `cat` to end
        assert run.wait() == -number


@pytest.mark.parametrize("case", ["typed", "typed at a program in another group", "sent"])
def test_an_interrupt_in_a_terminal_reaches_the_program_once(case):
    """SIGUSR1 is forwarded after any second SIGINT would have been."""
    program = """if True:
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, both := {signal.SIGINT, signal.SIGUSR1})
        if "group" in sys.argv[1]:
            os.setpgid(0, 0)
        signal.alarm(30)
        print("ready")
        first = signal.sigwait(both)
        os.kill(os.getppid(), signal.SIGUSR1)
        print("got", first.name, signal.sigwait(both).name)
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *SUPERVISOR, sys.executable, "-c", program, case]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as run, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        assert b"ready" in terminal.readline()
        run.send_signal(signal.SIGINT) if case == "sent" else terminal.write(b"\x03")
        assert b"got SIGINT SIGUSR1" in terminal.readline()
        assert NOTHING in terminal.readline()


@pytest.mark.parametrize("setting", ["exec 2>&-", "exec 2>/dev/full", "trap '' CHLD"])
def test_the_status_is_the_programs_wherever_it_runs(setting):
    command = ["bash", "-c", f'{setting}; exec "$@"', "bash", *SUPERVISOR, "sh", "-c", "exit 7"]
    assert subprocess.run(command, timeout=60).returncode == 7


def test_a_colon_in_the_temporary_folder_hides_no_model(tmp_path):
    (temporary := tmp_path / "12:00").mkdir()
    program = "import runpy, sys; runpy.run_path(sys.argv[1])['mark_enabled']()"
    command = [*SUPERVISOR, sys.executable, "-c", program, supervisor.__file__]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)}, capture_output=True)
    assert (done.returncode, done.stderr, list(tmp_path.rglob("*"))) == (0, b"", [temporary])


def test_two_installations_give_way_to_the_users_sitecustomize(tmp_path):
    shutil.copytree(STARTUP, tmp_path / "other")
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    path = os.pathsep.join(map(str, (STARTUP, tmp_path / "other", tmp_path)))
    done = subprocess.run([sys.executable, "-c", ""], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert (done.stdout, done.stderr) == (b"mine\n", b"")


def test_a_shell_script_is_not_given_to_python(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "execve")  # which would replace pytest
    (script := tmp_path / "my train.sh").write_text("#!/bin/bash")
    with pytest.raises(SystemExit, match=r"granite-swa run bash '.*/my train.sh'"):
        main(["run", str(script)])


@pytest.mark.slow
def test_transformers_serve(folder):
    if not transformers.utils.import_utils.is_serve_available():
        pytest.skip("needs FastAPI, uvicorn and openai")
    prompt = [5, 17, 3, 88, 41, 9, 61]
    tokenizer = tiny.tokenizer(eos_token="0")
    tokenizer.chat_template = " ".join(map(str, prompt))
    tokenizer.save_pretrained(folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    environment = ENVIRONMENT | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    message = {"role": "user", "content": "The template is the whole prompt."}
    body = {"model": "model", "messages": [message], "max_tokens": 9, "temperature": 0, "stream": False}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with (folder / "log").open("w") as log:
        command = [sys.executable, *RUN, "transformers", "serve", "model", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while server.poll() is None and not listens(port):
            time.sleep(0.2)
        assert server.poll() is None, (folder / "log").read_text()
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))
    finally:
        server.terminate()
        server.wait()
    expected = stock_model().cpu().generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
    assert answer["choices"][0]["message"]["content"].split() == list(map(str, expected.tolist()))
    assert "granite-swa run: enabled GraniteSWAForCausalLM" in (folder / "log").read_text()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
