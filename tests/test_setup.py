"""Which installs build the CUDA extension."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest


@pytest.mark.parametrize(("release", "built"), [("11.8", False), ("12.0", True), ("13.1", True)])
def test_an_old_nvcc_leaves_the_extension_out(release, built, tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.89'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    monkeypatch.delenv("GRANITE_SWA_CUDA", raising=False)
    setuptools = mock.MagicMock(build_ext=object)
    for name in ("setuptools", "setuptools.command.build_ext"):
        monkeypatch.setitem(sys.modules, name, setuptools)
    runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
    assert ("ext_modules" in setuptools.setup.call_args.kwargs) == built
