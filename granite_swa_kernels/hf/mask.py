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

from ..backends import registry
from .caller import forward_call
from .offloading import offloaded
from .packing import DOCUMENTS, documents_from, find_documents, require

# Words in `config.layer_types` that name layers whose keys are chosen by content, not by position.
_SELECTED_KEYS = {"compressed": "compressed keys", "sparse": "top-k key indices", "indexed": "top-k key indices"}
_OVERLAY = (
    "granite_swa does not support or_mask_function, and_mask_function or block_sequence_ids; "
    "pass a 4D attention_mask or use eager attention"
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
    weights: bool  # whether the call, or else the config, asks for the attention weights
    fallback: bool  # whether the eager backend runs on a GPU, where it reads lengths and offsets on the host
    offloaded: Any  # the cache, if it is offloaded
    # Lists, so that the copies from `to` share them.
    found: list[Tensor | None] = field(default_factory=list)  # the documents, if known when the mask was built
    found_late: list[Any] = field(default_factory=list)  # if not: the layer that searched, its positions, its result
    angles: list[Any] = field(default_factory=list)  # where the fused modules keep their RoPE tables

    # transformers converts 2D masks, and hands any other back to the mask function.
    ndim: ClassVar[int] = 4

    @classmethod
    def of_a_decode_step(cls, window: int | None, token_mask: Tensor | None) -> "Mask":
        """For any length of a cache that is appended to in place, which knows its own offsets."""
        return cls(1, True, window, 0, 0, 0, token_mask, first=False, weights=False, fallback=False, offloaded=None)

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
        """For eager attention, which under the name alone a module with a copied config may still run."""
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
        if found := self.found or options.get(DOCUMENTS):
            return found[0] if given is None else given
        # A mask that was built beforehand may serve many forwards. A new one begins when the same layer asks again.
        late, positions = self.found_late, options.get("position_ids")
        if late and late[0] != id(module) and late[1] is positions:
            return late[2]  # type: ignore[no-any-return]
        real = None if (key_mask := self.key_mask) is None else key_mask[:, : self.tokens]
        documents = find_documents(batch, self.tokens, real, options, self.first)
        if module is not None and not torch.compiler.is_compiling():  # a checkpointed layer may change nothing there
            late[:] = id(module), positions, documents
        return documents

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

    cache, arguments = forward_call()
    known = arguments or {}
    # The subtraction also copies a tensor offset, which the cache advances in place before attention runs.
    keys = q_offset - kv_offset, kv_length, kv_offset, token_mask
    weights = bool(known.get("output_attentions", config.output_attentions))
    setting = weights, takes_fallback(device, dtype), offloaded(cache)
    mask = Mask(q_length, causal, window, *keys, first, *setting)
    if first is False:
        return mask

    # transformers withdraws its permission to skip the mask when it folds documents into `mask_function`.
    plain = allow_is_causal_skip if causal else allow_is_bidirectional_skip
    folded = not plain and cache is None and token_mask is None and q_length > 1
    given, positions = known.get("cu_seq_lens_q") is not None, known.get("position_ids")
    if known.get("block_sequence_ids") is not None:
        raise NotImplementedError(_OVERLAY)
    # The search is made now if it can be, so that no layer has to read from the device.
    if window == 1 and not given:  # no token sees another
        mask.found.append(None)
    elif folded and not given and not (known and is_tracing(positions)):
        mask.found.append(documents_from(_document_starts(mask_function, batch_size, q_length, causal, device)))
    elif known:
        mask.found = known.get(DOCUMENTS, mask.found)
        if not mask.found and folded and not given and positions is not None:  # a trace folds them in, packed or not
            mask.found.append(documents_from(positions.expand(batch_size, -1).diff() != 1))
        elif not mask.found:
            mask.found.append(mask.documents(batch_size, known))
    return mask


@torch.compiler.assume_constant_result
def takes_fallback(device: torch.device, dtype: torch.dtype | None) -> bool:
    if device.type != "cuda":
        return device.type != "cpu"
    with torch.cuda.device(device):
        return dtype == torch.float64 or registry.unavailable("triton") is not None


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
