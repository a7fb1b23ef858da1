"""When cuDNN's attention may run. It builds a plan for each new shape: about half a second a pass, on a B200."""

import os
import threading
import warnings

import torch

from ..problem import Problem
from ..recording import each_call, setting

MOST_SHAPES = 4
_OLDEST = 91501  # earlier ones are wrong for lengths that 128 does not divide, and torch avoids them too
# With the second, torch's backward pass reads the LSE in another layout, whatever its strides.
_VARIABLES = "TORCH_CUDNN_SDPA_DEPRIORITIZED", "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"
_shapes: list[tuple[int, ...]] = []
_failed = threading.Event()


def is_fastest(device: torch.device) -> bool:
    """Whether this is a GPU on which it is by far the faster of torch's kernels."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def is_sound() -> bool:
    return (torch.backends.cudnn.version() or 0) >= _OLDEST and not any(os.environ.get(x) == "1" for x in _VARIABLES)


def is_worth_a_plan(problem: Problem) -> bool:
    """`auto` gives it the first few shapes of training. Each keeps its answer, so a recomputed pass has the same bits.

    The answer depends on earlier calls, which deterministic algorithms must not.
    """
    if problem.backend != "auto":
        return True
    if not problem.training or problem.deterministic or setting(torch._C._get_deterministic_algorithms):
        return False
    sizes = *problem.q.shape, problem.k.shape[2], problem.right
    return not setting(_has_failed) and bool(each_call(_admits, *sizes))


def give_up(error: Exception) -> None:
    """`auto` takes it no more."""
    _failed.set()
    cause = str(error).strip().partition("\n")[0][:300]
    warnings.warn(f"granite_swa_kernels runs a slower kernel in place of cuDNN, which failed: {cause}", stacklevel=2)


def _has_failed() -> bool:
    return _failed.is_set()


def _admits(*shape: int) -> bool:
    if len(_shapes) < MOST_SHAPES and shape not in _shapes:
        _shapes.append(shape)
    return shape in _shapes
