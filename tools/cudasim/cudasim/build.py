"""Compiles `driver/` into a `libcuda.so.1` on first use, in ptxsim's cache."""

import importlib.metadata
import importlib.util
import re
import subprocess
from pathlib import Path

from ptxsim import SimError
from ptxsim.build import cache_dir, digest, make

SOURCES = Path(__file__).with_name("driver")


def _package(name: str) -> Path:
    """Without importing it, which takes seconds."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SimError(f"cudasim needs {name}, which is not installed")
    return Path(spec.origin).parent


def _stubs(torch: Path, triton: Path) -> str:
    """C source in which each function that torch or Triton names says that it is missing, unless `driver/` has it."""
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *(torch / "lib").glob("lib*.so")], text=True)
    names = set(re.findall(r" U ((?:cuda|cublas|cu)[A-Z]\w+)", symbols))
    for file in ("driver.c", "driver.py"):
        names |= set(re.findall(r"\bcu[A-Z]\w+", (triton / "backends/nvidia" / file).read_text()))
    lines = ["int cudasim_blas(const char*), cudasim_missing(const char*);"]
    for name in sorted(name for name in names if "File" not in name):  # cuFile is a library of its own
        handler = "cudasim_blas" if name.startswith("cublas") else "cudasim_missing"
        lines.append(f'__attribute__((weak)) int {name}() {{ return {handler}("{name}"); }}')
    return "\n".join(lines)


def library() -> Path:
    torch, triton = _package("torch"), _package("triton")
    headers = torch.parent / "nvidia/cu13/include"
    if not (headers / "cuda_runtime_api.h").exists():
        raise SimError(f"cudasim needs a CUDA 13 build of torch, and {headers} is missing")
    sources = {path.name: path.read_bytes() for path in sorted(SOURCES.iterdir())}
    folder = cache_dir() / f"cudasim-{digest(sources, *map(importlib.metadata.version, ('torch', 'triton')))}"
    if (target := folder / "libcuda.so.1").exists():
        return target
    folder.mkdir(exist_ok=True)
    # As one unit, so that CUDA's headers are read once. Triton has those of the compiler, which torch's lack.
    (folder / "driver.cpp").write_text("".join(f'#include "{name}"\n' for name in sources if name.endswith(".cpp")))
    (folder / "stubs.c").write_text(_stubs(torch, triton))
    includes = (f"-I{path}" for path in (SOURCES, headers, triton / "backends/nvidia/include"))
    flags = ["-std=c++17", "-shared", "-fPIC", "-O1", "-w", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    return make(target, *flags, *includes, folder / "driver.cpp", "-xc", folder / "stubs.c")
