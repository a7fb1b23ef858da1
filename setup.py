"""Adds the CUDA extension if there is nvcc 12 or newer and GRANITE_SWA_CUDA is not 0."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TOOLKIT = os.environ.get("CUDA_HOME")
NVCC = shutil.which(os.environ.get("CUDACXX") or (f"{TOOLKIT}/bin/nvcc" if TOOLKIT else "nvcc"))


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import pybind11

        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": NVCC,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        with tempfile.TemporaryDirectory() as build:  # CMake's cache would remember the tools of an earlier install
            self.spawn(["cmake", "-S", ".", "-B", build, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items())])
            self.spawn(["cmake", "--build", build])


def is_recent(nvcc: str) -> bool:
    release = re.search(r"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    if release is None or int(release[1]) < 12:
        print(f"{nvcc} is not nvcc 12.0 or newer, so the CUDA extension is left out", file=sys.stderr)
        return False
    return True


if NVCC and os.environ.get("GRANITE_SWA_CUDA") != "0" and is_recent(NVCC):
    setup(
        ext_modules=[Extension("granite_swa_kernels._C", sources=[])],
        cmdclass={"build_ext": BuildWithCMake},
        setup_requires=["cmake>=3.24", "ninja", "pybind11>=2.12"],
    )
else:
    setup()
