"""`python -m tests.cli.damaged ARGUMENTS` is `granite-swa`, with faults. Its worker processes import this file too."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from granite_swa_kernels.cli.check import command, parts
from granite_swa_kernels.cli.main import main


def with_a_wrong_sign(size):
    from granite_swa_kernels.backends.triton.rope import rotate_rows

    rotate_rows._unsafe_update_src(rotate_rows.src.replace("y * c + x * s", "y * c - x * s"))
    return parts.PARTS["rope"](size)


def with_other_sinks(size):
    """In the forward pass of the backend that `auto` takes for a window."""
    from granite_swa_kernels.backends import device, registry

    module = registry.DECLARED["hopper" if device.current().capability == 90 else "triton"].launchers()
    forward = module.forward
    module.forward = lambda problem, *results: forward(
        problem._replace(sinks=problem.sinks.new_zeros(problem.sinks.shape)), *results
    )
    return parts.PARTS["window-short"](size)


def short_of_memory_at_first(size):
    if not (mark := Path(os.environ["MARK"])).exists():
        mark.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")


command.worker_count = lambda gpu_bytes: 2
parts.PARTS |= {
    "crowded": short_of_memory_at_first,
    "sign": with_a_wrong_sign,
    "sinks": with_other_sinks,
    "hangs": lambda size: time.sleep(1000),
    "dies": lambda size: os.kill(os.getpid(), signal.SIGKILL),
}

if __name__ == "__main__":
    sys.exit(main())
