"""Python imports this as it starts, in every process under `granite-swa run`. Nothing else puts its folder on the path.

It imports neither torch nor transformers: the program may first set variables such as HF_HOME.
"""

from __future__ import annotations  # the program may start an older Python

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any


class _WhenModelsLoad:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "transformers.modeling_utils" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                try:
                    import_module("granite_swa_kernels.cli.enabling").install(module.PreTrainedModel)
                except ImportError as error:  # another environment's Python, or an old transformers
                    print(f"granite-swa run: left every model in {sys.executable} as it is: {error}", file=sys.stderr)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _give_way_to_the_hidden_sitecustomize() -> None:
    """It comes later on the path. An earlier one may be that of another installation's `run`, which gave way to us."""
    folders = list(map(os.path.abspath, sys.path))
    spec = PathFinder.find_spec("sitecustomize", folders[folders.index(os.path.dirname(__file__)) + 1 :])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _WhenModelsLoad)
    _give_way_to_the_hidden_sitecustomize()
