"""The names of the attention, and the configs that hold them. Models share configs, so an enabled one gets its own."""

import copy
from typing import Any

from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .mixins import Mixin

NAME = "granite_swa"
PAGED_NAME, PARALLEL_NAME = f"paged|{NAME}", f"{NAME}_context_parallel"

FUSED_TYPES = ("granite_swa", "granitemoe_swa", "gpt_oss")  # the models with fused modules and a replayed step
SDPA_TYPES = ("gemma2", "gemma3_text", "mistral", "qwen3")  # the supported models that run SDPA unless told otherwise
# The models that the tests hold to eager attention, and that `granite-swa run` enables.
MODEL_TYPES = (*FUSED_TYPES, "flint", "mimo_v2_flash", "openai_privacy_filter", *SDPA_TYPES)


class OwnConfig(Mixin, name="config"):
    """An enabled model's config. transformers takes `output_attentions` only under eager, but we serve it too."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_mixins" in vars(cls):
            strict(cls)  # which collects the validators anew

    @property
    def output_attentions(self: Any) -> Any:
        return self._output_attentions

    @output_attentions.setter
    def output_attentions(self: Any, value: bool) -> None:
        if self._attn_implementation == NAME:
            self._output_attentions = value
        else:
            vars(PreTrainedConfig)["output_attentions"].fset(self, value)

    def validate_output_attentions(self: Any) -> None:
        if self._attn_implementation != NAME:
            PreTrainedConfig.validate_output_attentions(self)


def configured(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if isinstance(vars(x).get("config"), PreTrainedConfig)]


def copy_configs(model: PreTrainedModel, holder: nn.Module) -> None:
    """Gives `model`, and what wraps it in `holder`, configs that no other model has."""
    copies: dict[int, Any] = {}
    wrappers = [x for x in configured(holder) if x.config is model.config and model in x.modules()]
    for module in dict.fromkeys([*configured(model), *wrappers]):
        module.config = copy.deepcopy(module.config, copies)
