"""The attention functions that transformers calls in each layer. Past the first of them, q, k and v are [B, S, H, D].

They run once a layer for each token of `generate`, so what a forward's layers share is worked out in the mask.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...api import _reach, attention, attention_varlen, attention_with_kvcache
from ...ops.arguments import Attention
from ...ops.documents import in_graph, is_traced
from ...ops.packed import attention_in_documents
from .. import compat
from ..cache import InPlaceLayer, after_attention, join_streams
from ..configs import SDPA_TYPES
from ..notices import say_once
from .mask import Mask

OFFLOADED = "granite_swa_offloaded"  # the keyword under which an enabled model gives its layers an offloaded cache
INVARIANT = "_granite_swa_batch_invariant"  # the attribute of a module that holds `enable`'s keyword
DECODE_TOKENS = 16  # The most new tokens for which the decode kernels are fast.
# Keywords by which other models change the scores in ways that the kernels do not have.
_UNSUPPORTED = ("indices", "block_indices", "position_bias", "sinks")
_NOT_CAUSAL = (
    "this attention module's is_causal is False but its mask is causal, so SDPA and eager attention disagree. "
    'For bidirectional attention pass is_causal=False to the model; or load it with attn_implementation="sdpa"'
)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask | Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes q, k and v as [B, H, S, D]. Returns [B, S, H, Dv], and the weights only if they were asked for."""
    results = attend(module, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attention_mask, options)
    if query.is_cuda and not hasattr(module, INVARIANT):  # which the modules of an enabled model have
        _watch_for_offloading(module, query)
    return results


def _watch_for_offloading(module: nn.Module, query: Tensor) -> None:
    """Under the name alone, only the module is given the cache, so a hook on it joins an offloaded cache's streams."""
    if not in_graph(query) and after_attention not in module._forward_hooks.values():
        module.register_forward_hook(after_attention, with_kwargs=True)
        torch.cuda.synchronize(query.device)  # the hook comes too late for this call


def attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    invariant = getattr(module, INVARIANT, False)
    if isinstance(mask, Mask):
        if mask.causal and not getattr(module, "is_causal", True):
            _refuse_if_sdpa_differs(module, options)
        results = _attend(module, q, k, v, mask, options, invariant)
    elif mask is None and "read_index" in options:  # continuous batching, with the cache already read
        return _requests(module, q[0], k[0], v[0], options)
    else:
        results = _with_4d_mask(module, q, k, v, mask, options)
    if OFFLOADED in options:
        join_streams(options[OFFLOADED], q.device)
    return results


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any], invariant: bool
) -> tuple[Tensor, Tensor | None]:
    sinks, shared = scoring(options, mask.window, invariant)
    if k.shape[1] != mask.kv_length:
        k, v = compat.announced(k, v, mask.kv_length, mask.kv_offset)
    if invariant:
        k, v, mask = mask.from_first_token(k, v)
    offset = mask.q_offset
    unreadable = mask.fallback and isinstance(offset, Tensor) and mask.causal  # a CUDA graph could not capture the read
    if not unreadable and _decodes(mask, options):
        k = k if k.dtype == v.dtype else k.to(v.dtype)  # under autocast, transformers' RoPE returns float32
        return attention_with_kvcache(q, k, v, offset + mask.tokens, sinks, key_mask=mask.key_mask, **shared), None

    batch = q.shape[0]
    documents = mask.documents(batch, options, module)
    documents = None if documents is None else documents.to(q.device)
    if options.get("output_attentions") or mask.weights:
        return _stock_eager(module, q, k, v, mask.dense(batch, documents, q.device), options, "output_attentions")
    shared["causal"], shared["dropout_p"] = mask.causal, options.get("dropout", 0.0)
    if documents is None and unreadable:
        k, v, key_mask = mask.ending_at_queries(k, v)
        return attention(q, k, v, sinks, key_mask=key_mask, **shared), None
    if documents is None:
        return attention(q, k, v, sinks, key_mask=mask.key_mask, q_offset=offset, **shared), None

    key_documents = options.get("cu_seq_lens_k")
    both = documents, documents if key_documents is None else key_documents
    searched = options.get("cu_seq_lens_q") is None
    if (searched or mask.fallback) and (is_traced(documents) or documents.shape[0] == 0):
        return _in_documents(q, k, v, sinks, both, mask, shared), None
    if mask.kv_length != mask.tokens:
        k, v = k[:, : mask.tokens], v[:, : mask.tokens]
    out = attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *both, sinks, **shared)
    return out.view(batch, mask.tokens, *out.shape[1:]), None


def _in_documents(
    q: Tensor, k: Tensor, v: Tensor, sinks: Any, documents: tuple[Tensor, Tensor], mask: Mask, shared: dict[str, Any]
) -> Tensor:
    """In a graph, where only the run knows whether there are documents."""
    offsets, offset = (mask.q_offset, None) if isinstance(mask.q_offset, Tensor) else (None, mask.q_offset)
    seed = torch.randint(2**62, (), device=q.device) if shared["dropout_p"] else None
    reach = _reach(shared.pop("window"), shared.pop("causal"))
    a = Attention(q, k, v, sinks, mask.key_mask, offsets, *documents, seed, offset, *reach, backend="auto", **shared)
    return attention_in_documents(a, mask.fallback)


def append_and_attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any], invariant: bool = False
) -> Tensor | None:
    """The update of a cache's layer and the attention as one call. None if they have to be made apart."""
    if not isinstance(layer, InPlaceLayer) or not _decodes(mask, options) or (slots := layer.slots(k, v)) is None:
        return None
    if mask.fallback and isinstance(slots.length, Tensor):
        return None
    window, ring = mask.window, layer.is_sliding
    if ring:  # as in transformers, a cache that is shorter than the window narrows it
        size = slots.keys.shape[1]
        window = size if window is None or size < window else window
    sinks, shared = scoring(options, window, invariant)
    out: Tensor = attention_with_kvcache(q, *slots, sinks, k=k, v=v, ring=ring, key_mask=mask.token_mask, **shared)
    layer.advance(mask.tokens)
    return out


def paged_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    if "read_index" not in options:
        raise ValueError('attn_implementation="paged|granite_swa" runs only under continuous batching')
    k, v = compat.update_paged_cache(key, value, module.layer_idx, options)
    return _requests(module, query[0].transpose(0, 1), k, v, options)


def scoring(options: dict[str, Any], window: int | None, invariant: bool) -> tuple[Tensor | None, dict[str, Any]]:
    """The sinks, and the keywords that all the public functions share."""
    for name in _UNSUPPORTED:
        if name in options and options[name] is not None:
            raise NotImplementedError(f"granite_swa does not support the `{name}` that this model passes to attention")
    sinks, scale, softcap = compat.local_sinks(options.get("s_aux")), options.get("scaling"), options.get("softcap")
    return sinks, {"window": window, "scale": scale, "softcap": softcap, "batch_invariant": invariant}


def _refuse_if_sdpa_differs(module: Any, options: dict[str, Any]) -> None:
    if not options.get("is_causal") and getattr(getattr(module, "config", None), "model_type", None) in SDPA_TYPES:
        raise ValueError(_NOT_CAUSAL)


def _decodes(mask: Mask, options: dict[str, Any]) -> bool:
    """Whether the decode kernels serve this call: a few tokens after cached ones, in inference."""
    return (
        mask.first is False
        and mask.causal
        and mask.tokens <= DECODE_TOKENS
        and not (torch.is_grad_enabled() or options.get("dropout") or options.get("output_attentions") or mask.weights)
        and options.get("cu_seq_lens_q") is None
    )


def _with_4d_mask(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    scoring(options, None, False)  # for its refusals
    if isinstance(mask, Tensor) and mask.ndim == 4:
        return _stock_eager(module, q, k, v, mask, options, "a 4D attention_mask")
    got = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise TypeError(f"granite_swa needs the mask from its own mask function or a 4D tensor, got {got}")


def _requests(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, None]:
    """The requests of continuous batching lie end to end: q, k and v are [tokens, H, D]."""
    if getattr(module, INVARIANT, False):
        raise NotImplementedError("batch_invariant needs each key's place in its text, which continuous batching drops")
    sinks, shared = scoring(options, options.get("sliding_window"), False)
    boundaries = options["cu_seq_lens_q"], compat.paged_key_boundaries(options)
    return attention_varlen(q, k, v, *boundaries, sinks, dropout_p=options.get("dropout", 0.0), **shared)[None], None


def _stock_eager(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any], cause: str
) -> tuple[Tensor, Tensor]:
    """The model's own eager attention, for the two requests that are S x S by nature."""
    if getattr(module, INVARIANT, False):
        raise NotImplementedError(f"batch_invariant does not support {cause}, which runs transformers' eager attention")
    if q.is_cuda:
        say_once(f"with {cause}, transformers' eager attention runs in place of the kernels.")
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
    eager = sys.modules[getattr(module, "_stock", type(module)).__module__].eager_attention_forward
    out, weights = eager(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, **options)
    return out, weights
