"""`torch.ops.granite_swa._find_documents`: the documents of a packed batch, as `cu_seqlens` over its rows end to end.

The number of documents is a shape, so finding it reads from the device. A compiled graph holds the search as one op,
whose result has a size that only the run knows. A CUDA graph that is being captured cannot read, so there the number is
bounded instead, and what would have been an exception is an assertion on the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._library.fake_impl import allocate_size

# A capture has room for each row, these many more documents, and one for every so many tokens. Unused room costs time.
SPARE_DOCUMENTS = 64
TOKENS_PER_DOCUMENT = 64
_AMBIGUOUS = (
    "granite_swa: position_ids repeat where a row or a document begins, which may mean documents of one token or "
    "tokens that share a position. Give the documents as cu_seq_lens_q and cu_seq_lens_k, or mask the padding"
)


def documents_at(starts: Tensor) -> Tensor | None:
    """`starts` [B, S - 1] marks the tokens after a row's first that begin a document.

    For one document in each row the result is None, or in a graph a tensor with no entries.
    """
    return (_search_op if in_graph(starts) else _search)(starts, None, None, None)


def documents_by_position(positions: Tensor, real: Tensor | None, first: Tensor | None) -> Tensor | None:
    """The same, from positions [B, S] that restart. `real` is False at padding, and a False `first` finds nothing."""
    return (_search_op if in_graph(positions) else _search)(None, positions, real, first)


def is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor


def in_graph(x: Tensor) -> bool:
    return is_traced(x) or _capturing(x)


def require(condition: Tensor, message: str) -> None:
    """Inductor pastes `message` into C++ unescaped, so it must hold no double quote."""
    if in_graph(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _search(starts: Tensor | None, positions: Any, real: Tensor | None, first: Tensor | None) -> Tensor | None:
    starts = _restarts(positions, real, first) if starts is None else starts
    if starts is None:
        return None
    document = F.pad(starts, (1, 0), value=True).flatten().cumsum(0)
    if _capturing(starts):
        count = len(starts) + SPARE_DOCUMENTS + len(document) // TOKENS_PER_DOCUMENT
        require(
            document[-1] <= count,
            "granite_swa: too many short documents for a captured CUDA graph; pass cu_seq_lens_q and cu_seq_lens_k",
        )
    elif (count := int(document[-1])) == len(starts):
        return None
    return torch.searchsorted(document, torch.arange(1, count + 2, device=starts.device), out_int32=True)


def _restarts(positions: Tensor, real: Tensor | None, first: Tensor | None) -> Tensor | None:
    """`starts`, or None if the batch is not packed. Each token is compared with the last real one before it."""
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    slots, after_padding = torch.arange(positions.shape[1], device=positions.device), ~real[:, :-1]
    previous = torch.where(real, slots, -1).cummax(1).values[:, :-1]
    follows = real[:, 1:] & (previous >= 0) if first is None else real[:, 1:] & (previous >= 0) & first
    step = positions[:, 1:] - positions.gather(1, previous.clamp(min=0))
    stalls = follows & (step <= 0)
    if not _capturing(positions) and not stalls.any():
        return None

    # After right padding, `generate` counts on from the padding's position. That is the same document.
    start = positions.gather(1, real.byte().argmax(1, keepdim=True))
    stalls &= ~(after_padding & (positions.diff() == 1) & (positions[:, 1:] > start))
    rises, falls, repeats = follows & ~stalls, stalls & (step < 0), stalls & (step == 0)
    # A repeat of the position at which a document began, with no rise since, is how a document of one token looks.
    last_fall, last_rise = (torch.where(x, slots[1:], 0).cummax(1).values for x in (falls, rises))
    restarts = falls | (repeats & (last_fall >= last_rise))
    packed = (falls | (restarts & after_padding)).any()
    # Repeats that no rise follows may be padding, so they tell nothing.
    opening, shared = ((repeats & x)[:, :-1].logical_and(rises[:, 1:]).any() for x in (restarts, ~restarts))
    require(~opening | (packed & ~shared), _AMBIGUOUS)
    if _capturing(positions):
        require(
            ~packed,
            "granite_swa: position_ids restart; in a captured CUDA graph, packing needs cu_seq_lens_q and "
            "cu_seq_lens_k, or use_cache=False and no attention_mask",
        )
    if _capturing(positions) or not packed:
        return None
    require(
        (restarts | ~after_padding | ~follows).all(),
        "granite_swa: position_ids restart, so the batch is packed, but attention_mask has a hole inside a document",
    )
    # Each run of padding becomes a document of its own, which no real token sees.
    return restarts | (real[:, 1:] != real[:, :-1])


@torch.library.custom_op("granite_swa::_find_documents", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _search_op(starts: Tensor | None, positions: Tensor | None, real: Tensor | None, first: Tensor | None) -> Tensor:
    documents = _search(starts, positions, real, first)
    if documents is None:
        return _entries(starts if positions is None else positions, 0)
    if _capturing(documents):
        return documents
    # Inductor records a CUDA graph for each size, so empty documents fill it up to a power of two.
    return torch.cat([documents, documents[-1:].expand(2 ** (len(documents) - 1).bit_length() - len(documents))])


@_search_op.register_fake
def _(starts: Tensor | None, positions: Tensor | None, real: Tensor | None, first: Tensor | None) -> Tensor:
    # `new_dynamic_size` would break the graph, unless the user had asked for `fullgraph`.
    shapes = torch.library.get_ctx()._shape_env
    return _entries(starts if positions is None else positions, 0 if shapes is None else allocate_size(shapes))


def _entries(like: Any, size: Any) -> Tensor:
    return torch.empty(size, dtype=torch.int32, device=like.device)
