"""Completes the device as a process imports torch and `kernels`, and hands it modules that were linked for it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _after_torch(torch: ModuleType) -> None:
    from . import aten, kernels

    torch.backends.cuda.enable_cudnn_sdp(False)  # Neither is simulated.
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    # Nor is NCCL. `DataParallel` then copies, as in a build of torch without it.
    importlib.import_module("torch.cuda.nccl").is_available = lambda tensors: False  # type: ignore[attr-defined]
    torch._C._broadcast_coalesced = lambda tensors, devices, size: [
        [x.detach().to(d) for x in tensors] for d in devices
    ]
    kernels.install()
    if "CUDASIM_DRY" not in os.environ:
        aten.install()


def _after_kernels(kernels: ModuleType) -> None:
    from . import hub_layers

    hub_layers.install()


_AFTER: dict[str, Callable[[ModuleType], None]] = {"torch": _after_torch, "kernels": _after_kernels}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        linked, _, file = os.environ.get("CUDASIM_MODULE", "").partition("=")
        if name == linked:
            return importlib.util.spec_from_file_location(name, file)
        spec: Any = PathFinder.find_spec(name, path) if name in _AFTER else None
        if spec is None or spec.loader is None:  # A folder that only has the name has no loader.
            return None
        execute = spec.loader.exec_module

        def execute_and_complete(module: ModuleType) -> None:
            execute(module)
            _AFTER[name](module)

        spec.loader.exec_module = execute_and_complete
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder)
