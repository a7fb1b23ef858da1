"""The CUDA backend: the decode kernel in `csrc/`, for sm_80 and newer."""

import functools
import importlib
from typing import Any

import torch

from ..declaration import FROM_SM_80, Backend, BrokenError, Pass, UnusableError
from ..problem import CacheProblem

_CURE = "install the package again with nvcc 12.0 or newer on the PATH"


def extension() -> Any:
    try:
        return importlib.import_module("..._C", __package__)
    except ModuleNotFoundError as error:
        raise UnusableError(f"the CUDA extension is not built: {_CURE}") from error
    except ImportError as error:
        raise BrokenError(f"the CUDA extension is not loadable ({error}): {_CURE}") from error


@functools.cache
def _require(capability: int) -> None:
    """The driver may be older than the nvcc that built the extension, or the GPU not among its targets."""
    if error := extension().check_device():
        cure = "update the driver, or install the package again on this machine"
        raise BrokenError(f"its kernels do not load on this sm_{capability} GPU ({error}): {cure}")


def _refusal(problem: CacheProblem, which: Pass) -> str | None:
    dim, v_dim, most = problem.q.shape[-1], problem.v_cache.shape[3], extension().MAX_DIM
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, and q is {problem.q.dtype}"
    if dim > most or v_dim > most:
        return f"it takes head dims up to {most}, and these are {dim} and {v_dim}"
    if problem.quantised and (dim | v_dim) % 16:
        return f"with FP8 it takes head dims that are multiples of 16, and these are {dim} and {v_dim}"
    return None


BACKEND = Backend(
    "cuda",
    passes=("kvcache",),
    architectures=FROM_SM_80,
    refusal=_refusal,
    tuned_for=lambda kind: kind.light,
    require=_require,
)
