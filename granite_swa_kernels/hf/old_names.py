"""Opens what earlier releases pickled. Their pickles name private modules, and hold objects that replaced methods."""

import operator
import sys
from types import ModuleType
from typing import Any

import transformers
from transformers.models.granite_swa.modeling_granite_swa import GraniteSWAMLP

from .attention.modules import FUSED
from .configs import MODEL_TYPES, OwnConfig
from .integrations import liger, peft
from .mixins import Mixin, mix, mixed
from .model import GraniteSWAConfig, GraniteSWAForCausalLM, GraniteSWAModel, adopt

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")


def _retired(*unused: Any) -> None:
    """Stands for a hook or a replaced method until `_Upgrading` removes it."""


class _RetiredHooks:
    before = after = staticmethod(_retired)


class _Upgrading(Mixin, name="upgrading"):
    """On an enabled model, or a PEFT model with trained sinks, that has been made, and has yet to get its state."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = type(self).__bases__[1]
        self.__setstate__({k: x for k, x in state.items() if x is not _retired and not isinstance(x, _RetiredHooks)})
        for module in (self, self.base_model):
            for name in _HOOKS:
                hooks, with_kwargs = vars(module)[name], vars(module).get(f"{name}_with_kwargs", {})
                for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is _retired]:
                    del hooks[key]
                    with_kwargs.pop(key, None)
        if isinstance(self, transformers.PreTrainedModel):
            adopt(self)
        else:
            peft.upgrade(self)


def _upgrade(model: Any) -> Any:
    mix(model, _Upgrading)
    return _retired


def _blank(make: Any, args: tuple[Any, ...], overrides: list[Any]) -> Any:
    model = make(*args)
    for override in overrides:
        override(model)
    return model


def _table() -> dict[str, dict[str, Any]]:
    """For each module of `hf`, its old names and what they now stand for."""
    configs: list[Any] = [transformers.CONFIG_MAPPING[x] for x in MODEL_TYPES if x in transformers.CONFIG_MAPPING]
    return {
        "adapters": {"SaveWithSinks": _upgrade},
        "batching": {"InitContinuousBatching": _upgrade},
        "configs": {"SetAttention": _upgrade, **{x.__name__: mixed(x, OwnConfig) for x in configs}},
        "generation": {"PrepareCache": _upgrade},
        "liger": {
            "GraniteSWAMLP": mixed(GraniteSWAMLP, liger.FusedSwiGLU),
            "StockWithLiger": mixed(transformers.GraniteSWAForCausalLM, liger.FusedLoss),
            "WrapperWithLiger": mixed(GraniteSWAForCausalLM, liger.FusedLoss),
        },
        "loop": {"PrepareInputs": operator.attrgetter("prepare_inputs_for_generation")},
        "lost_sinks": dict.fromkeys(("_note_adapter", "_warn_of_loss"), _retired),
        "models": {
            "GraniteSWAConfig": GraniteSWAConfig,
            "GraniteSWAForCausalLM": mixed(GraniteSWAForCausalLM, _Upgrading),
            "GraniteSWAModel": mixed(GraniteSWAModel, _Upgrading),
            "_before_forward": _retired,
        },
        "modules": {stock.__name__: mixed(stock, mixin) for stock, (mixin, *_) in FUSED.items()},
        "override": {"_blank": _blank, "_Reduce": _retired},
        "parallel": {"_Hooks": _RetiredHooks},
        "reference": {f"{verb}Adapter": _retired for verb in ("Add", "Delete", "Disable", "Load", "Set")},
    }


def install() -> None:
    for module, names in _table().items():
        path = f"{__package__}.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(names)
