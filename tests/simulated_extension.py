"""Builds `csrc/` against the simulator's CUDA runtime, and stands it in for the package's own extension."""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAME = "granite_swa_kernels._C"


@functools.cache
def install():
    import ptxsim

    pybind11 = pytest.importorskip("pybind11")
    if not all(map(shutil.which, ("nvcc", "cmake", "ninja"))):
        pytest.skip("needs nvcc, CMake and Ninja")
    environment = os.environ | {
        "PYTHONPATH": str(Path(ptxsim.__file__).parents[1]),
        "CUDAARCHS": "80-virtual;90-virtual",
    }

    def run(*command):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    build = Path(tempfile.gettempdir(), "granite-swa-sim-" + sha256(f"{ROOT} {sys.prefix}".encode()).hexdigest()[:12])
    build.mkdir(exist_ok=True)
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_FLAGS": "-lineinfo",
            "CMAKE_MODULE_LINKER_FLAGS": run(sys.executable, "-m", "ptxsim", "link-flags"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
        run("cmake", "--build", build)
    spec = importlib.util.spec_from_file_location(NAME, next(build.glob("_C*.so")))
    sys.modules[NAME] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
