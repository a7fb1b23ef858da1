"""Finds the documents of a packed batch, as `cu_seqlens` over its rows laid end to end.

The number of documents is a shape, so finding it reads from the device. A compiled or captured graph cannot read, so
there the number is bounded instead, and what would have been an exception is an assertion on the device.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

# The keyword under which an enabled model hands its layers the documents that it found before running them.
DOCUMENTS = "granite_swa_documents"
# A graph has room for each row, these many more documents, and one for every so many tokens. Unused room costs time.
SPARE_DOCUMENTS = 64
TOKENS_PER_DOCUMENT = 64


def require(condition: Tensor, message: str) -> None:
    """Inductor pastes `message` into C++ unescaped, so it must hold no double quote."""
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def boundaries(starts: Tensor) -> Tensor:
    """`cu_seqlens` from `starts` [B, S - 1], which marks the tokens after a row's first that begin a document."""
    document = F.pad(starts, (1, 0), value=True).flatten().cumsum(0)
    if is_tracing(starts):
        count = starts.shape[0] + SPARE_DOCUMENTS + document.shape[0] // TOKENS_PER_DOCUMENT
        require(
            document[-1] <= count,
            "granite_swa: too many short documents to find in a compiled graph; pass cu_seq_lens_q and cu_seq_lens_k",
        )
    else:
        count = int(document[-1])
    return torch.searchsorted(document, torch.arange(1, count + 2, device=starts.device), out_int32=True)


def find_documents(
    batch: int, tokens: int, real: Tensor | None, options: Mapping[str, Any], first: bool | Tensor = True
) -> Tensor | None:
    """The documents that a forward's `cu_seq_lens_q` or `position_ids` describe, or None for one in each row.

    `real` [B, S] is False at padding. `first` is a tensor where only the device knows whether the cache is empty.
    """
    given: Tensor | None = options.get("cu_seq_lens_q")
    if given is not None:
        if real is not None:
            require(real.all(), "granite_swa: cu_seq_lens_q cannot be combined with an attention_mask that has padding")
        return given
    positions = options.get("position_ids")
    if positions is None or positions.shape not in ((1, tokens), (batch, tokens)) or tokens == 1:
        return None

    positions = positions.expand(batch, tokens)
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real.to(positions.device, torch.bool)
    slots = torch.arange(tokens, device=positions.device)
    previous = torch.where(real, slots, -1).cummax(1).values[:, :-1]  # the last real token before each of 1..S-1
    follows = real[:, 1:] & (previous >= 0)
    restarts = follows & (positions[:, 1:] <= positions.gather(1, previous.clamp(min=0)))
    # After right padding, `generate` counts on from the padding's position 0. That is the same document.
    restarts &= real[:, :-1] | (positions[:, 1:] == 0)
    if is_tracing(positions):
        require(
            ~(restarts.any() & first),
            "granite_swa: position_ids restart; in a compiled graph, packing needs cu_seq_lens_q and cu_seq_lens_k, "
            "or use_cache=False and no attention_mask",
        )
        return None
    if not restarts.any():
        return None
    require(
        (restarts | real[:, :-1] | ~follows).all(),
        "granite_swa: position_ids restart, so the batch is packed, but attention_mask has a hole inside a document",
    )
    # Each run of padding becomes a document of its own, which no real token sees.
    return boundaries(restarts | (real[:, 1:] != real[:, :-1]))
