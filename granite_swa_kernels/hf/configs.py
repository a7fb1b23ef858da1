"""transformers keeps the choice of attention in configs, which models share and libraries copy. Here it is the model's.

The classes keep their parents' names, by which transformers finds their models and tokenizers.
"""

import copy
from typing import Any

import transformers
from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from .layer import NAME, SDPA_TYPES
from .override import Override

# The models that the tests hold to eager attention, and that `granite-swa run` enables.
MODEL_TYPES = (
    "granite_swa",
    "granitemoe_swa",
    "gpt_oss",
    "flint",
    "mimo_v2_flash",
    "openai_privacy_filter",
    *SDPA_TYPES,
)


class _GivesWeights:
    """transformers takes `output_attentions` only under eager, but these layers give the weights too."""

    _attn_implementation: Any
    _output_attentions: Any

    @property
    def output_attentions(self) -> Any:
        return self._output_attentions

    @output_attentions.setter
    def output_attentions(self, value: bool) -> None:
        if self._attn_implementation == NAME:
            self._output_attentions = value
        else:
            vars(PreTrainedConfig)["output_attentions"].fset(self, value)

    def validate_output_attentions(self: Any) -> None:
        if self._attn_implementation != NAME:
            PreTrainedConfig.validate_output_attentions(self)


@strict
class GraniteSWAConfig(_GivesWeights, transformers.GraniteSWAConfig):
    pass


def _subclass(stock: Any) -> Any:
    """It becomes a name of this module, where pickle looks for it."""
    if stock.__name__ not in globals():
        globals()[stock.__name__] = strict(type(stock.__name__, (_GivesWeights, stock), {"__module__": __name__}))
    return globals()[stock.__name__]


_OWN_CLASSES = {CONFIG_MAPPING[x]: _subclass(CONFIG_MAPPING[x]) for x in MODEL_TYPES if x in CONFIG_MAPPING}


class SetAttention(Override):
    """Also reaches the modules that have a copy of the config, such as PEFT's `modules_to_save`."""

    name = "set_attn_implementation"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self.model
        type(model).set_attn_implementation(model, *args, **kwargs)
        for part in model.modules():  # outer models first
            if isinstance(part, PreTrainedModel):
                for module in _configured(part):
                    if module.config.model_type == part.config.model_type:
                        module.config._attn_implementation_internal = part.config._attn_implementation


def copy_configs(model: PreTrainedModel, holder: nn.Module) -> None:
    """Gives `model`, and what wraps it in `holder`, configs that no other model has."""
    copies: dict[int, Any] = {}
    wrappers = [x for x in _configured(holder) if x.config is model.config and model in x.modules()]
    for module in dict.fromkeys([*_configured(model), *wrappers]):
        module.config = copy.deepcopy(module.config, copies)


def own_configs(model: PreTrainedModel) -> None:
    """Takes the configs that `model` has as its own. `enable` then copies them neither for it nor for a part of it."""
    for module in _configured(model):
        module.config.__class__ = _OWN_CLASSES.get(type(module.config), type(module.config))
        if isinstance(module, PreTrainedModel):
            SetAttention(module)


def _configured(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if isinstance(vars(x).get("config"), PreTrainedConfig)]
