"""The GPU that Triton would launch on. Asks Triton's driver and not `torch.cuda`, so a stand-in driver works too."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import recording, switches
from .declaration import BrokenError, UnusableError, broken

INTERPRETER = 0  # the capability of Triton's interpreter
_GRAPHS_HOLD_DEPENDENT_LAUNCHES = 12030  # from CUDA 12.3


class Device(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    memory: str  # the type of torch device whose tensors its kernels can read

    def refusal(self, x: Tensor) -> str | None:
        if self.capability == INTERPRETER:
            return "Triton's interpreter computes bfloat16 products wrongly" if x.dtype == torch.bfloat16 else None
        return None if x.device.type == self.memory else f"it needs tensors on {self.memory}, and q is on {x.device}"


def current() -> Device:
    try:
        import triton
    except ImportError as error:
        raise BrokenError("Triton is not installed: pip install triton") from error
    if triton.knobs.runtime.interpret:
        return Device(INTERPRETER, 1, "cpu")
    try:
        driver = recording.setting(getattr, triton.runtime.driver, "active")
    except Exception as error:
        if torch.cuda.is_available() and torch.version.hip is None:  # Triton builds its driver with a C compiler
            raise broken("Triton cannot start on this GPU", error) from error
        raise UnusableError(f"Triton found no GPU: {error}") from error
    return _describe(driver, driver.get_current_device())


def dependent_launch() -> bool:
    """Whether a kernel may start before those ahead of it end. Any launch may be captured, so graphs must allow it."""
    gpu = current()
    if gpu.capability < 90 or switches.DEPENDENT_LAUNCH in switches.disabled():
        return False
    return gpu.memory != "cuda" or driver_version() >= _GRAPHS_HOLD_DEPENDENT_LAUNCHES


def driver_version() -> int:
    """The newest CUDA that the driver serves, such as 12030. It may be older than the one that torch was built with."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


@functools.lru_cache(maxsize=64)
def _describe(driver: Any, index: int) -> Device:
    target = driver.get_current_target()
    if target.backend != "cuda":
        raise UnusableError(f"it needs an NVIDIA GPU, and Triton targets {target.backend}")
    processors = driver.utils.get_device_properties(index)["multiprocessor_count"]
    return Device(target.arch, processors, driver.get_active_torch_device().type)
