"""`demo` and `info`."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import granite_swa_kernels
from granite_swa_kernels.backends import registry
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.hf.attention import functions as layer
from tests.hf.tiny import DEVICE, stock_model

# The demo runs in bfloat16 on a GPU: a few roundings of 2**-8 a layer, on both sides.
CLOSE = 1e-5 if DEVICE.type == "cpu" else 5e-2
TIMES = r"[\d.]+ ms +[\d.]+ ms +[\d.]+x"


def printed(output, label):
    return re.search(rf"^{label}  +(.*)$", output, re.MULTILINE).group(1)


def difference(output, label):
    return float(printed(output, label).split()[0])


def assert_demo_agrees(output):
    backends = re.findall(r"(full|window) layers: forward (\w+), backward (\w+), decode (\w+)", output)
    assert [layers for layers, *_ in backends] == ["full", "window"]
    assert {name == "eager" for _, *names in backends for name in names} == {DEVICE.type == "cpu"}
    for label in ("logits", "gradients", "sink gradients"):
        assert 0 < difference(output, label) < CLOSE


def test_demo(capsys):
    assert main(["demo", "--tokens", "160", "--new-tokens", "3"]) == 0
    output = capsys.readouterr().out
    assert "20/4 heads, head dim 128, window 128" in printed(output, "model")
    assert_demo_agrees(output)
    assert ("not on a GPU" if DEVICE.type == "cpu" else "too few steps") in printed(output, "decode step")
    for label in ("training step", "generation"):
        assert re.fullmatch(TIMES, printed(output, label))
    assert re.fullmatch(
        "3 of 3 equal" if DEVICE.type == "cpu" else "[0-3] of 3 equal", printed(output, "generated tokens")
    )


@pytest.mark.gpu
def test_demo_on_a_gpu_replays_and_shows_times_only_if_that_is_real(sized, graphs, tmp_path, capsys):
    stock_model().save_pretrained(tmp_path)
    assert main(["demo", "--model", str(tmp_path), "--tokens", "20", "--new-tokens", "9"]) == 0
    output = capsys.readouterr().out
    assert_demo_agrees(output)
    assert printed(output, "decode step").endswith("replayed from a CUDA graph")
    assert graphs.replays
    for label in ("training step", "generation", "  without replay"):
        assert re.fullmatch(sized("not timed, since the device is simulated", TIMES), printed(output, label))
    assert (" ms" in output) == sized(False, True)


def test_demo_shows_a_wrong_kernel(tmp_path, capsys, monkeypatch):
    right = layer.attention
    monkeypatch.setattr(
        layer, "attention", lambda q, k, v, sinks, **options: right(q, k, v, sinks + math.log(9), **options)
    )
    stock_model().save_pretrained(tmp_path)
    main(["demo", "--model", str(tmp_path), "--tokens", "20", "--new-tokens", "2"])
    assert difference(capsys.readouterr().out, "logits") > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["demo", "--prompt", "text"], "--prompt needs --model"),
        (["demo", "--tokens", "1"], "at least 2, got '1'"),
        (["demo", "--model", "m", "--prompt", "text", "--tokens", "5"], "not allowed with"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_demo_names_a_folder_that_holds_no_model(tmp_path):
    with pytest.raises(SystemExit, match=f"cannot load --model {re.escape(str(tmp_path))}"):
        main(["demo", "--model", str(tmp_path)])


def test_info(capsys, monkeypatch):
    monkeypatch.setattr(registry, "unavailable", lambda name: None if name == "eager" else f"no room for {name}")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert printed(output, "torch") == torch.__version__
    assert printed(output, "transformers") == transformers.__version__
    assert (torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU") in printed(output, "device")
    assert printed(output, "backend eager") == "usable"
    assert printed(output, "backend triton") == "not usable: no room for triton"


@pytest.mark.gpu
def test_info_on_a_gpu_runs_each_backend(capsys):
    assert main(["info"]) == 0
    output, (major, minor) = capsys.readouterr().out, torch.cuda.get_device_capability()
    assert printed(output, "device").startswith(f"{torch.cuda.get_device_name()} (sm_{major}{minor}, ")
    assert re.fullmatch(r"for CUDA 1\d\.\d", printed(output, "driver"))
    assert printed(output, "tuned table") == "none"
    usable = {name for name in registry.DECLARED if printed(output, f"backend {name}") == "usable"}
    assert usable >= {"eager", "triton", "torch"}
    assert ("hopper" in usable, "cuda" in usable) == (major == 9, printed(output, "CUDA extension") == "loads")


def test_without_transformers_info_works_and_demo_says_what_to_install():
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "from granite_swa_kernels import *\n"
        "from granite_swa_kernels.cli.main import main\n"
        "main(['info']); main(['demo'])"
    )
    root = Path(granite_swa_kernels.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert printed(result.stdout, "backend eager") == "usable"
    assert result.returncode == 1
    assert "pip install 'transformers>=5.17'" in result.stderr
    assert "Traceback" not in result.stderr
