"""Which of a forward's keywords say that its batch is packed, and by which rule."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.documents import documents_at, documents_by_position, require
from ..compat import given_cache

FOUND = "granite_swa_documents"  # the keyword under which an enabled model gives its layers a `Found`


class Found(NamedTuple):
    documents: Tensor | None
    at_jumps: bool = False  # whether they are by transformers' rule, which not every model applies


def find_documents(
    batch: int, tokens: int, real: Tensor | None, options: Mapping[str, Any], first: bool | Tensor = True
) -> Tensor | None:
    """`cu_seqlens` for `cu_seq_lens_q`, or for `position_ids` that restart. `real` [B, S] is False at padding.

    `first` is a tensor where only the device knows whether the cache is empty.
    """
    given: Tensor | None = options.get("cu_seq_lens_q")
    if given is not None:
        if real is not None:
            require(real.all(), "granite_swa: cu_seq_lens_q cannot be combined with an attention_mask that has padding")
        return given
    positions = options.get("position_ids")
    if first is False or positions is None or positions.shape not in ((1, tokens), (batch, tokens)) or tokens == 1:
        return None
    real = None if real is None else real.to(positions.device, torch.bool)
    empty = first.to(positions.device) if isinstance(first, Tensor) else None
    return documents_by_position(positions.expand(batch, tokens), real, empty)


def find_before_masks(model: Any, batch: int, tokens: int, given: Mapping[str, Any]) -> Found:
    """For a base model that is about to be called with `given`, whose `attention_mask` is [B, S] or None."""
    real, positions, cache = given.get("attention_mask"), given.get("position_ids"), given_cache(given)
    if given.get("cu_seq_lens_q") is not None or positions is None:
        return Found(find_documents(batch, tokens, real, given))
    use_cache = getattr(model.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    makes_cache = use_cache and not (model.training and getattr(model, "gradient_checkpointing", False))
    if cache is None and real is None and not makes_cache and positions.shape in ((1, tokens), (batch, tokens)):
        return Found(documents_at(positions.expand(batch, tokens).diff() != 1), at_jumps=True)
    return Found(find_documents(batch, tokens, real, given, cache is None or cache.get_seq_length() == 0))
