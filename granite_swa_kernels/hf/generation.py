"""Gives the caches that one model makes for itself the layers of `cache.py`, and each call of `generate` a `Replay`."""

import sys
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticCache
from transformers.generation import GenerationMode
from transformers.utils.import_utils import is_tracing

from . import replay
from .cache import in_place
from .compat import CACHE, CACHES, cache_keyword
from .layer import NAME
from .loop import REPLAY, PrepareInputs
from .override import Override

REPLAYS = "_granite_swa_replays"  # the attribute of a model that holds `enable`'s keyword


class PrepareCache(Override):
    """The step of `generate` that makes the cache."""

    name = "_prepare_cache_for_generation"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if PrepareInputs.name not in vars(model):
            PrepareInputs(model)

    def __call__(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model, given = self.model, model_kwargs.get(CACHE)
        result = getattr(type(model), self.name)(model, generation_config, model_kwargs, mode, *args, **kwargs)
        cache: Any = model_kwargs.get(CACHE)
        # Attention weights have a column for each slot, so they keep transformers' slots.
        wanted = model.config._attn_implementation == NAME and not generation_config.output_attentions
        rolls_back = generation_config.is_assistant or mode == GenerationMode.ASSISTED_GENERATION
        kinds = (DynamicCache,) if rolls_back else (DynamicCache, StaticCache)
        if wanted and given is None and type(cache) in kinds and not cache.offloading:
            in_place(cache)
        if not getattr(model, REPLAYS, True):
            replay.note(model, "the model was enabled with replay=False")
        elif rolls_back or type(vars(model).get(PrepareInputs.name)) is not PrepareInputs:
            replay.note(model, "decoding is assisted, or the model prepares its own inputs")
        elif not torch.compiler.is_compiling():
            call = sys._getframe(1)  # of `generate`
            if call.f_locals.get("custom_generate") is None:
                model_kwargs[REPLAY] = replay.Replay(model, generation_config, call)
            else:  # it may copy its keywords, or hand them to another call
                replay.note(model, "the loop is the caller's own")
        return result


def new_cache(model: PreTrainedModel, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword that stands for the cache which a forward in inference is about to make, or else nothing."""
    if model.training or torch.is_grad_enabled() or is_tracing():
        return {}
    use_cache = model.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    if not use_cache or any(kwargs.get(name) is not None for name in CACHES):
        return {}
    return {cache_keyword(kwargs): in_place(DynamicCache(config=model.config))}
