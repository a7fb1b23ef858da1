"""`enable`, and transformers' GraniteSWA classes with it applied.

The classes keep their parents' names: transformers saves the name in `config.architectures` and picks the loss by it.
"""

import copy
from typing import Any, TypeVar

import transformers
from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from . import configs
from .batching import InitContinuousBatching
from .generation import REPLAYS, PrepareCache, new_cache
from .integrations import liger as with_liger
from .integrations.peft import AdapterMixin, adopt_loaded
from .layer import NAME
from .mask import Mask
from .mixins import mix
from .modules import FUSED_MODELS, fuse
from .packing import DOCUMENTS

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, liger: bool = False, replay: bool = True) -> Model:
    """Switches one loaded transformers model, or a module that wraps one, to the fused kernels. Returns it.

    The model gets its own copy of its config. With `liger`, a GraniteSWA model also trains with Liger's fused loss and
    SwiGLU, and such a step returns no logits. Without `replay`, `generate` neither fuses its decode step nor replays it
    from a CUDA graph.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"enable needs a transformers model, got {type(model).__name__}")
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise TypeError(f"enable needs a transformers model, and {type(model).__name__} holds none")
    outer = parts[0]
    if outer.config._attn_implementation != NAME and not outer._can_set_attn_implementation():
        raise ValueError(f"{type(outer).__name__} does not use transformers' attention interface")
    if liger:
        with_liger.apply(outer)
    if configs.SetAttention.name not in vars(outer):
        configs.copy_configs(outer, model)
        configs.own_configs(outer)
    outer.set_attn_implementation(NAME)
    if _before_forward not in outer.base_model._forward_pre_hooks.values():
        outer.base_model.register_forward_pre_hook(_before_forward, with_kwargs=True)
    mix(outer, AdapterMixin)
    for part in reversed(parts):  # inner models first, so that each module follows its own model's config
        fuse(part)
    if isinstance(outer, GenerationMixin):
        InitContinuousBatching(outer)
        if isinstance(outer.base_model, FUSED_MODELS):
            PrepareCache(outer)
            setattr(outer, REPLAYS, replay)
    adopt_loaded(outer)
    return model


def _before_forward(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if model.config._attn_implementation != NAME or len(args) > 1:
        return None
    cache = new_cache(model, kwargs) if isinstance(model, FUSED_MODELS) else {}
    # One search serves all layer types. It is left to the mask function, unless the masks were built beforehand.
    found: list[Any] = [None] if kwargs.get("position_ids") is None and kwargs.get("cu_seq_lens_q") is None else []
    given = kwargs.get("attention_mask")
    for mask in given.values() if isinstance(given, dict) else (given,):
        if isinstance(mask, Mask) and not (found or mask.found or mask.first is False):
            inputs = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
            found.append(mask.documents(inputs.shape[0], kwargs))
    return args, {**kwargs, **cache, DOCUMENTS: found}


@strict
class GraniteSWAConfig(configs.GraniteSWAConfig):
    """transformers' `GraniteSWAConfig`, with `attn_implementation="granite_swa"` as the default."""

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        _default_to_fused(self)


class _Fused(PreTrainedModel):
    def __init__(self, config: transformers.GraniteSWAConfig) -> None:
        config = copy.deepcopy(config)  # other models may be made from the caller's
        _default_to_fused(config)
        super().__init__(config)
        if config._attn_implementation == NAME:
            enable(self)


class GraniteSWAModel(_Fused, transformers.GraniteSWAModel):
    """transformers' `GraniteSWAModel`, enabled unless another `attn_implementation` is asked for."""

    config: GraniteSWAConfig


class GraniteSWAForCausalLM(_Fused, transformers.GraniteSWAForCausalLM):
    """transformers' `GraniteSWAForCausalLM`, enabled unless another `attn_implementation` is asked for."""

    config: GraniteSWAConfig


def _default_to_fused(config: transformers.GraniteSWAConfig) -> None:
    # With `output_attentions`, every layer would run eager attention anyway.
    if config._attn_implementation is None and not config.output_attentions:
        config._attn_implementation = NAME
