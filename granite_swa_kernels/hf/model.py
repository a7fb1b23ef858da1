"""`enable`, the mixin that it gives a model, and transformers' GraniteSWA classes with that mixin.

The classes keep their parents' names: transformers saves the name in `config.architectures` and picks the loss by it.
"""

import copy
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import transformers
from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel, StaticCache
from transformers.generation import GenerationMode
from transformers.utils.import_utils import is_tracing

from . import compat
from .attention.functions import INVARIANT, OFFLOADED
from .attention.mask import Mask
from .attention.modules import fuse
from .attention.packing import FOUND, Found, find_before_masks
from .cache import in_place, is_plain
from .configs import FUSED_TYPES, MODEL_TYPES, NAME, OwnConfig, configured, copy_configs
from .generation.replay import OTHER_LOOP, Replaying, skip
from .integrations.liger import apply as apply_liger
from .integrations.peft import AdapterMixin, adopt_loaded, warn_of_unmarked
from .mixins import Mixin, mix
from .notices import say_once

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, liger: bool = False, replay: bool = True, batch_invariant: bool = False) -> Model:
    """Switches one loaded transformers model to the fused kernels, and gives it its own copy of its config.

    Args:
        model: The model, or a module that wraps it. It is changed in place and returned.
        liger: Trains a GraniteSWA model with Liger's fused loss and SwiGLU. Such a step returns no logits.
        replay: If false, `generate` neither fuses its decode step nor replays it from a CUDA graph.
        batch_invariant: Gives each token's attention, RoPE and norms the same bits in training and in `generate`.
    """
    outer = outermost(model, "enable")
    for name, value in (("liger", liger), ("replay", replay), ("batch_invariant", batch_invariant)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if outer.config._attn_implementation != NAME and not outer._can_set_attn_implementation():
        raise ValueError(f"{type(outer).__name__} does not use transformers' attention interface")
    adopt_loaded(outer)
    if liger:
        apply_liger(outer)
    if not isinstance(outer, Enabled):
        warn_of_unmarked(outer)
        copy_configs(outer, model)
    adopt(outer)
    outer.set_attn_implementation(NAME)
    vars(outer)["_granite_swa_replays"] = replay
    for module in configured(outer):
        vars(module)[INVARIANT] = batch_invariant
    return model


def outermost(model: object, caller: str) -> PreTrainedModel:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a transformers model, got {type(model).__name__}")
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            return part
    raise TypeError(f"{caller} needs a transformers model, and {type(model).__name__} holds none")


def adopt(model: Any) -> None:
    """Gives a model, its modules and the configs that it has their mixins. `enable` then copies no config."""
    for module in configured(model):
        if module.config.model_type in MODEL_TYPES:
            mix(module.config, OwnConfig)
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    for part in reversed(parts):  # inner models first, so that a module follows its own model's config
        fuse(part)
    # A user's own class around a model may take other arguments, so our keywords are added further in.
    vars(model)["_granite_swa_wraps"] = wraps = model.base_model is model and len(parts) > 1
    for part in [x for x in parts if x.config.model_type in MODEL_TYPES] if wraps else [model]:
        mix(part.base_model, Enabled)
    mix(model, Enabled)
    mix(model, AdapterMixin)
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    if model.config.model_type in FUSED_TYPES and prepare is GenerationMixin.prepare_inputs_for_generation:
        mix(model, Replaying)


class Enabled(Mixin, name="model"):
    """On a model and on its base model. Under another attention implementation, each method is its parent's."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(copy.deepcopy(config), *args, **kwargs)  # other models may be made from the caller's
        adopt(self)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_base = self.base_model is self and not vars(self).get("_granite_swa_wraps")
        if len(args) < 2 and is_base and self.config._attn_implementation == NAME:
            kwargs = {**kwargs, **_cache_keywords(self, kwargs)}
            # A hook may change the inputs. Then, as under the name alone, the layers search for documents.
            if not self._forward_pre_hooks and (found := _documents(self, args, kwargs)) is not None:
                kwargs[FOUND] = found
        return super().__call__(*args, **kwargs)

    def set_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> None:
        """Also reaches the modules that have a copy of the config, such as PEFT's `modules_to_save`."""
        super().set_attn_implementation(*args, **kwargs)
        for part in self.modules():  # outer models first
            for module in configured(part) if isinstance(part, PreTrainedModel) else ():
                if module.config.model_type == part.config.model_type:
                    module.config._attn_implementation_internal = part.config._attn_implementation

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        with compat.keeping_attention(self) if self.config._attn_implementation == NAME else nullcontext():
            return super().init_continuous_batching(*args, **kwargs)

    def _prepare_cache_for_generation(
        self: Any, config: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = model_kwargs.get(compat.CACHE)
        result = super()._prepare_cache_for_generation(config, model_kwargs, mode, *args, **kwargs)
        if getattr(self, INVARIANT, False):  # on a static cache it would compile the step, which then rounds otherwise
            config.disable_compile = True
        if self.config._attn_implementation != NAME or self.config.model_type not in FUSED_TYPES:
            return result
        cache: Any = model_kwargs.get(compat.CACHE)
        rolls_back = config.is_assistant or mode == GenerationMode.ASSISTED_GENERATION
        kinds = (DynamicCache,) if rolls_back else (DynamicCache, StaticCache)
        # Attention weights have a column for each slot, so they keep transformers' slots.
        if given is None and is_plain(cache, *kinds) and not config.output_attentions:
            in_place(cache)
        if rolls_back or not isinstance(self, Replaying):
            skip(self, OTHER_LOOP)
        return result


def _cache_keywords(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Points the layers to an offloaded cache, or stands in for the cache that a forward in inference would make."""
    if (cache := compat.given_cache(given)) is not None:
        return {OFFLOADED: cache} if getattr(cache, "offloading", False) else {}
    if model.training or torch.is_grad_enabled() or is_tracing() or model.config.model_type not in FUSED_TYPES:
        return {}
    use_cache = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    cache = DynamicCache(config=model.config) if use_cache else None
    return {compat.cache_keyword(given): in_place(cache)} if cache is not None and is_plain(cache, DynamicCache) else {}


def _documents(model: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Found | None:
    """One search for all layers, made before they run. None leaves it to them."""
    inputs = next((x for x in (*args, given.get("input_ids"), given.get("inputs_embeds")) if x is not None), None)
    if inputs is None or inputs.ndim < 2 or inputs.shape[1] == 1:
        return None
    mask, (batch, tokens) = given.get("attention_mask"), inputs.shape[:2]
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    if isinstance(mask, Mask):  # `generate` builds the masks of a static cache itself
        return Found(mask.documents(batch, given)) if mask.starts is None else None
    fits = given.get("attention_mask") is None or getattr(given["attention_mask"], "shape", None) == (batch, tokens)
    ordinary = fits and isinstance(compat.given_cache(given), (Cache, type(None)))  # continuous batching has others
    return find_before_masks(model, batch, tokens, given) if ordinary else None


@strict
class GraniteSWAConfig(OwnConfig, transformers.GraniteSWAConfig):  # type: ignore[misc]
    """transformers' `GraniteSWAConfig`, with `attn_implementation="granite_swa"` as the default."""

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        _default_to_kernels(self)


class _Wrapper(AdapterMixin, Enabled):
    def __init__(self, config: transformers.GraniteSWAConfig) -> None:
        name, was_used = config._attn_implementation, config._experts_implementation is not None  # a model sets both
        if was_used and name != NAME and torch.cuda.is_available():
            say_once(
                f"{type(self).__name__} runs {name} attention, which an earlier model left in its config. "
                "Call enable(model) for the kernels."
            )
        super().__init__(_default_to_kernels(copy.deepcopy(config)))


class GraniteSWAModel(_Wrapper, transformers.GraniteSWAModel):  # type: ignore[misc]
    """transformers' `GraniteSWAModel`, enabled unless another `attn_implementation` is asked for."""

    config: GraniteSWAConfig


class GraniteSWAForCausalLM(Replaying, _Wrapper, transformers.GraniteSWAForCausalLM):  # type: ignore[misc]
    """transformers' `GraniteSWAForCausalLM`, enabled unless another `attn_implementation` is asked for."""

    config: GraniteSWAConfig


def _default_to_kernels(config: transformers.GraniteSWAConfig) -> transformers.GraniteSWAConfig:
    # With `output_attentions`, every layer would run eager attention anyway.
    if config._attn_implementation is None and not config.output_attentions:
        config._attn_implementation = NAME
    return config
