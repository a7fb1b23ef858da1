"""The entry point runs in every vLLM process, whatever the release and whichever backend its user chose."""

import enum
import importlib.util
import subprocess
import sys
from unittest import mock

import pytest

from granite_swa_kernels.vllm import register

REGISTRY = "vllm.v1.attention.backends.registry"


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_vllm_that_takes_no_new_names_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, REGISTRY, None)
    register()
    registry = mock.Mock(AttentionBackendEnum=enum.Enum("AttentionBackendEnum", ["FLASH_ATTN", "CUSTOM"]))
    monkeypatch.setitem(sys.modules, REGISTRY, registry)
    register()
    registry.register_backend.assert_not_called()


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: run scripts/vllm-test")
def test_it_adds_a_name_and_nothing_else():
    output = run(f"""
import sys
import granite_swa_kernels.vllm
assert "vllm" not in sys.modules
from vllm.plugins import load_general_plugins
from {REGISTRY} import AttentionBackendEnum
before = set(AttentionBackendEnum)
load_general_plugins()
assert [x.name for x in set(AttentionBackendEnum) - before] == ["GRANITE_SWA"]
assert not any(x.is_overridden() for x in before)
granite_swa_kernels.vllm.register()
assert "granite_swa_kernels.vllm.backend" not in sys.modules
""")
    assert "GRANITE_SWA" not in output
