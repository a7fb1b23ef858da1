"""What differs between the transformers releases that this package supports: "early" is 5.17, "late" is 5.27."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.masking_utils import create_causal_mask

# The keyword of the cache. Late releases take either, but not both.
CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
_PREFIXES_NAMES = "paged|sdpa" in AttentionInterface()


def cache_keyword(kwargs: Mapping[str, Any]) -> str:
    """The keyword under which to add a cache to a forward's `kwargs`."""
    return "past_key_values" if "past_key_values" in kwargs else CACHE


def given_cache(kwargs: Mapping[str, Any]) -> Any:
    return kwargs.get(cache_keyword(kwargs)) if kwargs.get(CACHE) is None else kwargs[CACHE]


def update_cache(cache: Any, key: Tensor, value: Tensor, layer: int, options: dict[str, Any]) -> Any:
    """Late releases let the cache edit the attention function's keywords."""
    return cache.update(key, value, layer, kwargs=options) if CACHE == "cache" else cache.update(key, value, layer)


def announced(k: Tensor, v: Tensor, kv_length: int, kv_offset: int | Tensor) -> tuple[Tensor, Tensor]:
    """In early releases, a sliding cache that may have to roll back also returns tokens that have left its window."""
    surplus = k.shape[1] - kv_length
    if not 0 < surplus <= kv_offset:
        raise ValueError(f"the layer has {k.shape[1]} keys, but its attention mask covers {kv_length}")
    return k[:, surplus:], v[:, surplus:]


def local_sinks(sinks: Any) -> Any:
    """Under tensor parallelism, early releases pass a DTensor, while q is local."""
    if isinstance(sinks, nn.Module):  # an adapter has sinks of its own
        sinks = sinks()
    return sinks.to_local() if hasattr(sinks, "to_local") else sinks


def update_paged_cache(key: Tensor, value: Tensor, layer: int, options: Mapping[str, Any]) -> Any:
    """Early releases leave this to the attention function, which they look up with `paged|` before its name."""
    return options["cache"].update(key, value, layer, options["read_index"], options["write_index"])


def paged_key_boundaries(options: Mapping[str, Any]) -> Any:
    """Continuous batching's `cu_seq_lens_k`. Early releases pass those of every layer type."""
    given = options["cu_seq_lens_k"]
    if isinstance(given, dict):
        return given["full_attention" if options.get("sliding_window") is None else "sliding_attention"]
    return given


@contextmanager
def keeping_attention(model: PreTrainedModel) -> Iterator[None]:
    """While continuous batching starts, early releases move to flash attention, and late ones refuse unknown names."""
    owner, field, stand_in = (
        (model, "_supports_flash_attn", False)
        if _PREFIXES_NAMES
        else (model.config, "_attn_implementation", "paged|eager")
    )
    own = getattr(owner, field)
    setattr(owner, field, stand_in)
    try:
        yield
    finally:
        setattr(owner, field, own)
