"""`granite-swa run`, each time in a process of its own."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

from tests.hf import tiny
from tests.hf.tiny import stock_model

RUN = ["-m", "granite_swa_kernels", "run"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(["site", str(Path(__file__).parents[2])]),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PROGRAM = """
import json, os, sys
os.environ["HF_HOME"] = "chosen"
import neighbour, huggingface_hub.constants, torch, transformers
from transformers import AutoConfig, AutoModelForCausalLM as Auto, GraniteSWAForCausalLM

def kind(model):
    return model.config._attn_implementation, type(model.model.layers[0].self_attn).__module__.partition(".")[0]

small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9, "intermediate_size": 8}
make = lambda *args, **changes: Auto.from_config(AutoConfig.for_model(*args, **changes))
small |= {"num_key_value_heads": 2, "head_dim": 8}
vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
multimodal = make("gemma3", text_config=small, vision_config=vision, mm_tokens_per_image=4)
found = {
    "auto": kind(Auto.from_pretrained("model")),
    "class": kind(GraniteSWAForCausalLM.from_pretrained("model", output_loading_info=True)[0]),
    "config": kind(Auto.from_config(config := AutoConfig.from_pretrained("model"))),
    "config again": kind(Auto.from_config(config)),
    "keeps its config": Auto.from_config(config).config is config,
    "by name": kind(Auto.from_pretrained("model", attn_implementation="granite_swa")),
    "asked": kind(Auto.from_pretrained("model", attn_implementation="eager")),
    "asked in the config": kind(Auto.from_config(AutoConfig.from_pretrained("model", attn_implementation="eager"))),
    "unsupported": kind(make("llama", **small)),
    "head dim": kind(make("qwen3", **small | {"head_dim": 4})),
    "head dim by name": kind(make("qwen3", **small | {"head_dim": 4}, attn_implementation="granite_swa")),
    "bidirectional": kind(make("gemma3_text", **small, use_bidirectional_attention=True)),
    "multimodal": list(multimodal(torch.tensor([[1, 2, 3]])).logits.shape),
    "rest": [sys.customised, __name__, sys.argv[1:], huggingface_hub.constants.HF_HOME],
}
open(f"found{os.environ.get('RANK', '')}.json", "w").write(json.dumps(found))
sys.exit(int("RANK" not in os.environ) * 7)
"""


@pytest.fixture
def folder(tmp_path):
    stock_model().save_pretrained(tmp_path / "model")
    (tmp_path / "my program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customised = True")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "status", "files"),
    [
        ([*RUN, "my program.py"], 7, ["found"]),
        pytest.param([*RUN, "-m", "my program"], 7, ["found"], marks=pytest.mark.slow),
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
    ids=["script", "module", "torchrun"],
)
def test_a_program_runs_unchanged(command, status, files, folder):
    arguments = ["-m", "--help", "$(a b); 'c"]
    done = subprocess.run(
        [sys.executable, *command, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    ours, stock, default = ["granite_swa", "granite_swa_kernels"], ["eager", "transformers"], ["sdpa", "transformers"]
    for name in files:
        assert json.loads((folder / f"{name}.json").read_text()) == {
            **dict.fromkeys(("auto", "class", "config", "config again", "by name"), ours),
            **dict.fromkeys(("asked", "asked in the config", "head dim by name"), stock),
            **dict.fromkeys(("unsupported", "head dim", "bidirectional"), default),
            "keeps its config": True,
            "multimodal": [1, 3, 9],
            "rest": [True, "__main__", arguments, "chosen"],
        }


def test_a_missing_program_is_named(tmp_path):
    done = subprocess.run(
        [sys.executable, *RUN, "absent.py"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.strip()) == (
        1,
        "granite-swa run: 'absent.py' is neither a file nor a command on the PATH",
    )


def test_a_folder_does_not_hide_a_command(tmp_path):
    """As a clone of a project, beside its command."""
    (tmp_path / "echo").mkdir()
    done = subprocess.run([sys.executable, *RUN, "echo", "ran"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert done.stdout == b"ran\n"


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ('#!/bin/sh\necho "$1"', b"a b\n"),
        ("import sys; print(sys.argv[1])", b"a b\n"),
        ("#!/absent", b"granite-swa run: cannot start 'train'"),
    ],
    ids=["shell", "python", "no interpreter"],
)
def test_an_executable_file(text, printed, tmp_path):
    (script := tmp_path / "train").write_text(text)
    script.chmod(0o700)
    done = subprocess.run([sys.executable, *RUN, "train", "a b"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert printed in done.stdout + done.stderr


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
