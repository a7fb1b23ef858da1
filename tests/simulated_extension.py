"""Builds `csrc/` for a simulator, and stands it in for the package's own extension.

`python tests/simulated_extension.py` prints the value that `CUDASIM_MODULE` needs.
"""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
from ptxsim.build import cache_dir, digest, runtime_object
from ptxsim.fatbin import cuda_home

ROOT = Path(__file__).parents[1]
NAME = "granite_swa_kernels._C"
CAN_BUILD = all(map(shutil.which, ("nvcc", "cmake", "ninja")))


def build(runtime):
    """The module, linked with `runtime` in place of CUDA's. Another runtime costs only another link."""
    sources = [ROOT / "CMakeLists.txt", *sorted((ROOT / "csrc").iterdir())]
    folder = cache_dir() / f"extension-{digest([x.read_bytes() for x in sources], sys.version, pybind11.__version__)}"
    output = folder / digest(runtime)
    output.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(output.glob("_C*.so")):
            shutil.copytree(ROOT / "csrc", folder / "csrc", dirs_exist_ok=True)
            shutil.copy2(sources[0], folder)
            settings = {
                "CMAKE_BUILD_TYPE": "Release",
                "CMAKE_CUDA_FLAGS": "-lineinfo",
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
                "CMAKE_MODULE_LINKER_FLAGS": f"-Wl,--no-as-needed {runtime}",
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11.get_cmake_dir(),
            }
            _cmake(folder, "-S", ".", "-B", "build", "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
            _cmake(folder, "--build", "build")
    return next(output.glob("_C*.so"))


def _cmake(folder, *arguments):
    environment = os.environ | {"CUDAARCHS": "80-virtual;90-virtual", "LD_PRELOAD": ""}
    done = subprocess.run(["cmake", *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@functools.cache
def install():
    """For ptxsim's CPU tensors, in this process."""
    if not CAN_BUILD:
        pytest.skip("needs nvcc, CMake and Ninja")
    spec = importlib.util.spec_from_file_location(NAME, build(runtime_object(cuda_home() / "include")))
    sys.modules[NAME] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def for_cudasim():
    from cudasim.build import library

    return f"{NAME}={build(library())}" if CAN_BUILD else ""


if __name__ == "__main__":
    print(for_cudasim())
