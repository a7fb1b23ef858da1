"""The GPU that Triton would launch on. Asks Triton's driver and not `torch.cuda`, so a stand-in driver works too."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import recording
from .declaration import BrokenError, UnusableError, broken

INTERPRETER = 0  # the capability of Triton's interpreter


class Device(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    memory: str  # the type of torch device whose tensors its kernels can read

    def refusal(self, x: Tensor) -> str | None:
        if self.capability == INTERPRETER:
            return "Triton's interpreter computes bfloat16 products wrongly" if x.dtype == torch.bfloat16 else None
        return None if x.device.type == self.memory else f"it needs tensors on {self.memory}, and q is on {x.device}"


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda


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


@functools.lru_cache(maxsize=64)
def _describe(driver: Any, index: int) -> Device:
    target = driver.get_current_target()
    if target.backend != "cuda":
        raise UnusableError(f"it needs an NVIDIA GPU, and Triton targets {target.backend}")
    processors = driver.utils.get_device_properties(index)["multiprocessor_count"]
    return Device(target.arch, processors, driver.get_active_torch_device().type)
