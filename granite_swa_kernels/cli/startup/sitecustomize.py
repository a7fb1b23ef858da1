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
    undecided: weakref.WeakSet[Any] = weakref.WeakSet()
    parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # configs inside another, by id
    init = base.__init__

    @functools.wraps(init)
    def noting(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(config, "_attn_implementation", "") in (None, "granite_swa") and id(config) not in parts:
            undecided.add(self)
            import_module("granite_swa_kernels.hf")  # which registers the name
        init(self, config, *args, **kwargs)
        # A multimodal model builds the masks of the language model that it loads.
        inner = (getattr(config, name, None) for name in config.sub_configs)
        parts.update({id(x): x for x in inner if hasattr(x, "sub_configs")})

    def enabling(load: Callable[..., Any]) -> Any:
        @functools.wraps(load)
        def load_and_enable(cls: type, *args: Any, **kwargs: Any) -> Any:
            result = load(cls, *args, **kwargs)
            model = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
            if model in undecided:
                _enable_if_served(model)
            return result

        return classmethod(load_and_enable)

    base.__init__ = noting
    base.from_pretrained = enabling(base.from_pretrained.__func__)
    base._from_config = enabling(base._from_config.__func__)


def _enable_if_served(model: Any) -> None:
    from granite_swa_kernels import hf
    from granite_swa_kernels.backends.problem import HEAD_DIMS

    if model.config.model_type not in hf.MODEL_TYPES:
        return
    name, dims = type(model).__name__, {vars(x).get(key) for x in model.modules() for key in ("head_dim", "v_head_dim")}
    if odd := dims - {None, *HEAD_DIMS}:
        if model.config._attn_implementation == hf.NAME:  # as in a config that was copied from an enabled model's
            model.set_attn_implementation("eager")
        outcome = f"left {name} on {model.config._attn_implementation}: the kernels take no head dim of {min(odd)}"
    elif getattr(model.config, "use_bidirectional_attention", False):
        outcome = f"left {name} as it is: use_bidirectional_attention is set"
    else:
        hf.configs.own_configs(model)  # not copies: the program may go on to change the config that it passed
        hf.enable(model)
        outcome = f"enabled {name}"
    print(f"granite-swa run: {outcome}", file=sys.stderr)


def _run_the_sitecustomize_that_this_hides() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec("sitecustomize", others)) is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if find_spec("granite_swa_kernels"):  # the program may start a Python of another environment
        sys.meta_path.insert(0, _WhenModelsLoad)
    _run_the_sitecustomize_that_this_hides()
