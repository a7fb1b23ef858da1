"""Python imports this as it starts, in every process under `granite-swa run`. Nothing else puts its folder on the path.

It imports neither torch nor transformers: the program may first set variables such as HF_HOME.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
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
                _enable_on_loading(module.PreTrainedModel)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _enable_on_loading(base: Any) -> None:
    """Only `__init__` sees whether an attention was asked for, by keyword or in a config. It fills in a default."""
    undecided: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # with what their configs named
    init = base.__init__

    @functools.wraps(init)
    def noting(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(config, "_attn_implementation", "") in (None, "granite_swa"):
            undecided[self] = config._attn_implementation
            import_module("granite_swa_kernels.hf")  # which registers the name
        init(self, config, *args, **kwargs)

    def enabling(load: Callable[..., Any]) -> Any:
        @functools.wraps(load)
        def load_and_enable(cls: type, *args: Any, **kwargs: Any) -> Any:
            result = load(cls, *args, **kwargs)
            model = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
            if (
                model in undecided
                and model.config.model_type in (hf := import_module("granite_swa_kernels.hf")).MODEL_TYPES
            ):
                given = model.config
                hf.enable(model)
                if given is not model.config:  # `__init__`'s default would look asked for to the config's next model
                    given._attn_implementation = undecided[model]
                print(f"granite-swa run: enabled {type(model).__name__}", file=sys.stderr)
            return result

        return classmethod(load_and_enable)

    base.__init__ = noting
    base.from_pretrained = enabling(base.from_pretrained.__func__)
    base._from_config = enabling(base._from_config.__func__)


def _run_the_sitecustomize_that_this_hides() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec("sitecustomize", others)) is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if find_spec("granite_swa_kernels"):  # the program may start a Python of another environment
        sys.meta_path.insert(0, _WhenModelsLoad)
    _run_the_sitecustomize_that_this_hides()
