"""The mask function: it describes which keys a layer's queries see, in memory linear in length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from ...backends import registry, switches
from ...ops.documents import documents_at, require
from ..configs import FUSED_TYPES, OwnConfig
from ..notices import say_once
from .packing import FOUND, find_documents

# Words in `config.layer_types` that name layers whose keys are chosen by content, not by position.
_SELECTED_KEYS = {"compressed": "compressed keys", "sparse": "top-k key indices", "indexed": "top-k key indices"}
_OVERLAY = (
    "granite_swa does not support or_mask_function, and_mask_function or block_sequence_ids; "
    "pass a 4D attention_mask or use eager attention"
)
_ADDED = (
    "an attention module adds the mask to its own scores, so it runs eager attention in place of the kernels, and "
    "keeps packed documents apart only with use_cache=False and no attention_mask"
)
_FULL = "granite_swa: the static cache is full; make it with a larger max_cache_len"


@dataclass
class Mask:
    """What the layers of one type share in one forward."""

    tokens: int  # queries in each row
    causal: bool
    window: int | None
    q_offset: int | Tensor  # the key slot of the first query
    kv_length: int
    kv_offset: int | Tensor  # tokens that have left the cache
    token_mask: Tensor | None  # [B, T], from the first token of the text
    first: bool | Tensor  # whether the queries are all the tokens so far
    weights: bool = False  # whether the config asks for the attention weights
    fallback: bool = False  # whether our eager backend runs on a GPU, where it reads lengths and offsets on the host
    starts: Tensor | None = None  # [B, S - 1], where documents begin, if transformers has found that they are packed
    enabled: bool = False  # whether `enable` has switched the model, and so also the modules that PEFT copied
    # Lists, so that the copies from `to` share them.
    found: list[Any] = field(default_factory=list)  # the layer that searched for documents, its positions, its result
    angles: list[Any] = field(default_factory=list)  # where the fused modules keep their RoPE tables

    # transformers converts 2D masks, and hands any other back to the mask function.
    ndim: ClassVar[int] = 4

    @property
    def key_mask(self) -> Tensor | None:
        """[B, kv_length]: the part of `token_mask` for the keys that the cache's `update` returns."""
        if self.token_mask is None:
            return None
        if isinstance(self.kv_offset, Tensor):
            return self.token_mask[:, torch.arange(self.kv_length, device=self.kv_offset.device) + self.kv_offset]
        if self.token_mask.shape[1] == self.kv_length:
            return self.token_mask
        return self.token_mask[:, self.kv_offset : self.kv_offset + self.kv_length]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        moved: dict[str, Any] = {
            name: x.to(device, non_blocking=non_blocking) for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return replace(self, **moved)

    def __radd__(self, scores: Tensor) -> Tensor:
        """For eager attention in a patched module, which gets the mask that transformers would have given it."""
        if not self.enabled:
            raise RuntimeError(f"granite_swa: {_ADDED}. If PEFT has copied that module, call enable(model)")
        say_once(f"{_ADDED}.")
        visible = self.dense(len(scores), self.documents(len(scores), {}), scores.device)
        return scores.masked_fill(~visible, torch.finfo(scores.dtype).min)

    def documents(self, batch: int, options: Mapping[str, Any], module: object = None) -> Tensor | None:
        """`cu_seqlens` if the batch may be packed. Reads from the device once in a forward at most."""
        given: Tensor | None = options.get("cu_seq_lens_q")
        if given is not None:
            if self.first is not True:
                raise NotImplementedError("granite_swa supports cu_seq_lens_q only with no cache or a new one")
            if self.token_mask is None:
                return given
        elif self.first is False:
            return None
        early = options.get(FOUND)
        if early is not None and (early.documents is None or not early.at_jumps or self.starts is not None):
            return early.documents  # type: ignore[no-any-return]
        # A mask that was built beforehand may serve many forwards. A new one begins when the same layer asks again.
        found, positions = self.found, options.get("position_ids")
        if found and found[0] != id(module) and found[1] is positions:
            return found[2]  # type: ignore[no-any-return]
        if self.starts is not None and given is None:
            documents = documents_at(self.starts)
        else:
            real = None if (key_mask := self.key_mask) is None else key_mask[:, : self.tokens]
            documents = find_documents(batch, self.tokens, real, options, self.first)
        if module is not None and not torch.compiler.is_compiling():  # a checkpointed layer may change nothing there
            found[:] = id(module), positions, documents
        return documents

    def from_first_token(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, "Mask"]:
        """With zeros for the tokens that have left a window's cache, so that each key has its place in the text."""
        if isinstance(left := self.kv_offset, Tensor):
            raise NotImplementedError("batch_invariant takes at most 16 tokens at once on a compiled static cache")
        k, v = (F.pad(x, (0, 0, 0, 0, left, 0)) if left else x for x in (k, v))
        return k, v, replace(self, q_offset=self.q_offset + left, kv_length=self.kv_length + left, kv_offset=0)

    def ending_at_queries(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """k, v and the key mask, moved so that the last query sits at the last slot. That needs no offset."""
        slots = torch.arange(self.tokens - self.kv_length, self.tokens, device=k.device) + self.q_offset
        shown, slots = (slots >= 0).expand(k.shape[0], -1), slots.clamp(min=0)
        return k[:, slots], v[:, slots], shown if (key_mask := self.key_mask) is None else shown & key_mask[:, slots]

    def dense(self, batch: int, documents: Tensor | None, device: torch.device) -> Tensor:
        """The same mask as a bool tensor [B, 1, S, kv_length], for callers who ask for the attention weights."""
        tokens = self.tokens
        rows, slots = torch.arange(tokens, device=device), torch.arange(self.kv_length, device=device)
        distance = (rows + self.q_offset)[:, None] - slots
        visible = torch.ones(batch, tokens, self.kv_length, dtype=torch.bool, device=device)
        if self.causal:
            visible &= distance >= 0
        if self.window is not None:
            visible &= distance.abs() < self.window
        if (key_mask := self.key_mask) is not None:
            visible &= key_mask[:, None]
        if documents is not None:
            document = torch.bucketize(torch.arange(batch * tokens, device=device), documents, right=True)
            visible[..., :tokens] &= document.view(batch, tokens, 1) == document.view(batch, 1, tokens)
        return visible[:, None]


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    q_offset: int | Tensor,
    kv_offset: int | Tensor,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | Mask | None,
    config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    **unused: Any,
) -> Mask:
    """Registered with `AttentionMaskInterface`, which calls it once for each layer type before the layers run."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    _refuse_other_patterns(config, mask_function, local_size, use_vmap)
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must have 2 or 4 dimensions, got shape {list(attention_mask.shape)}")

    causal = allow_is_bidirectional_skip is None  # only the builders of bidirectional masks pass it
    window = local_size if causal or local_size is None else local_size + 1

    # A static cache counts its tokens on the device. Decoding never reads that count.
    if isinstance(q_offset, Tensor):
        if isinstance(kv_offset, Tensor):
            kv_offset = kv_offset.to(device)
        elif causal:  # not a ring, and the decode kernel cannot raise
            torch._assert_async(q_offset <= kv_offset + kv_length - q_length, _FULL)
        if q_length > 1 and not is_tracing(q_offset):
            q_offset, kv_offset = int(q_offset), int(kv_offset)
    token_mask = _padded(attention_mask, kv_length, kv_offset, config)
    first: bool | Tensor = False
    if causal or kv_length == q_length:
        if isinstance(q_offset, Tensor):
            first = q_length > 1 and q_offset == 0
        elif q_offset == 0:
            first = True

    # transformers withdraws its permission to skip the mask when it folds documents into `mask_function`.
    plain = allow_is_causal_skip if causal else allow_is_bidirectional_skip
    folded = not plain and first is True and token_mask is None and 1 < q_length == kv_length
    starts = _document_starts(mask_function, batch_size, q_length, causal, device) if folded else None
    enabled, fallback = isinstance(config, OwnConfig), takes_fallback(device, dtype)
    if q_length == 1 and device.type == "cuda" and not enabled and config.model_type in FUSED_TYPES:
        say_once("decoding is neither fused nor replayed under attn_implementation alone. Call enable(model) for that.")
    # The subtraction also copies a tensor offset, which the cache advances in place before attention runs.
    keys = q_offset - kv_offset, kv_length, kv_offset, token_mask
    return Mask(q_length, causal, window, *keys, first, config.output_attentions, fallback, starts, enabled)


@torch.compiler.assume_constant_result
def takes_fallback(device: torch.device, dtype: torch.dtype | None) -> bool:
    if device.type != "cuda":
        return device.type != "cpu"
    with torch.cuda.device(device):
        cause = "they take no float64" if dtype == torch.float64 else registry.unavailable("triton")
    if cause is not None:
        say_once(f"attention runs without the kernels: {cause}.")
    return cause is not None or "triton" in switches.disabled()


def _padded(mask: Tensor | None, kv_length: int, kv_offset: int | Tensor, config: PreTrainedConfig) -> Tensor | None:
    """Hides the tokens past the mask's end. Behind a static cache, its shape stays the same as the text grows."""
    if mask is None or not isinstance(kv_offset, Tensor):
        return prepare_padding_mask(mask, kv_length, kv_offset)  # type: ignore[arg-type]
    step, tokens = config.max_position_embeddings, mask.shape[1]
    return F.pad(mask, (0, (max(tokens, kv_length) + step - 1) // step * step - tokens))


def _refuse_other_patterns(
    config: PreTrainedConfig, mask_function: Callable[..., Tensor], local_size: int | None, use_vmap: bool
) -> None:
    if use_vmap or mask_function.__name__ == "or_mask":
        raise NotImplementedError(_OVERLAY)
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise NotImplementedError(f"granite_swa does not support chunked attention (attention_chunk_size={local_size})")
    for layer_type in sorted(set(getattr(config, "layer_types", None) or ())):
        for word, cause in _SELECTED_KEYS.items():
            if word in layer_type:
                raise NotImplementedError(f"granite_swa does not support {cause}, which {layer_type} layers use")


def _document_starts(
    mask_function: Callable[..., Tensor], batch: int, tokens: int, causal: bool, device: torch.device
) -> Tensor:
    """A token that does not see the one before it begins a document."""
    rows, later = torch.arange(batch, device=device)[:, None], torch.arange(1, tokens, device=device)[None]
    head = rows.new_zeros(())
    if causal:
        require(~mask_function(rows, head, later - 1, later).any(), _OVERLAY)
    return ~mask_function(rows, head, later, later - 1).expand(batch, -1)
