"""Puts this package's `flash_attn` functions beneath transformers' flash attention, for `granite-swa run`.

The model keeps the name that the program gave, and all of transformers' code above those functions still runs. Training
stacks patch that code, some of them by that name, for packing and sequence parallelism.

The `kernels` library can load a folder in place of a hub kernel, but that reaches neither an installed flash-attn nor
an environment without `kernels`, and transformers would still rename the attention of a model with sinks.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flash_attention

from .. import flash_attn
from ..ops.documents import documents_by_position

# transformers' names for FlashAttention, and those of its builds on the hub, with an optional @revision or :function.
_NAMES = re.compile(r"(paged\|)?(flash_attention_[234]|kernels-community/(vllm-)?flash-attn[234]?([@:].+)?)")
_FUNCTIONS = flash_attn.flash_attn_func, flash_attn.flash_attn_varlen_func, flash_attn.flash_attn_with_kvcache


def serves(name: str | None) -> bool:
    return name is not None and _NAMES.fullmatch(name) is not None


def install(base: Any) -> None:
    """`base` is `PreTrainedModel`."""
    load, check = flash_utils._lazy_imports, base._check_and_adjust_attn_implementation

    @functools.wraps(load)
    def load_ours(implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if serves(implementation):
            return *_FUNCTIONS, flash_utils._pad_input, flash_utils._unpad_input
        return load(implementation, *args, **kwargs)

    @functools.wraps(check)
    def accept(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' own check wants a GPU and an installed flash-attn, or else downloads one."""
        usable = getattr(self, "_compatible_flash_implementations", None) or [attn_implementation]
        if serves(attn_implementation) and self._supports_flash_attn and any(map(serves, usable)):
            return _register(attn_implementation)
        return check(self, attn_implementation, *args, **kwargs)

    flash_utils._lazy_imports, base._check_and_adjust_attn_implementation = load_ours, accept
    stock = flash_utils._flash_attention_forward
    flash_utils._flash_attention_forward = _keeping_documents_apart(stock)
    if flash_attention._flash_attention_forward is stock:
        flash_attention._flash_attention_forward = flash_utils._flash_attention_forward
    # Stacks ask this before they load a model, and the answer would take a download.
    for name in ("is_flash_attn_2_available", "is_flash_attn_3_available"):
        setattr(transformers.utils, name, _or_ours(getattr(transformers.utils, name)))


def _register(name: str) -> str:
    """Makes `name` known as transformers does once it has downloaded a kernel. Returns the name for the config."""
    functions, masks = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
    if "paged|flash_attention_2" not in functions:  # newer transformers has no such prefix
        name = name.removeprefix("paged|")
    if name not in functions:
        functions.register(name, functions["paged|" * name.startswith("paged|") + "flash_attention_2"])
        masks.register(name, masks["flash_attention_2"])
    flash_utils.lazy_import_flash_attention(name)  # a compiled forward cannot
    return name


def _keeping_documents_apart(attend: Callable[..., Any]) -> Any:
    """transformers takes each row of a padded batch as one document, even where its positions restart."""

    @functools.wraps(attend)
    def attend_by_document(
        query_states: Tensor,
        key_states: Tensor,
        value_states: Tensor,
        attention_mask: Tensor | None,
        *args: Any,
        **options: Any,
    ) -> Any:
        cached = key_states.shape[1] != query_states.shape[1]
        if attention_mask is not None and not cached and serves(options.get("attn_implementation")):
            documents = _documents(options.get("position_ids"), attention_mask)
            if documents is not None:  # each run of padding is one of them
                attention_mask = None
                options |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), documents)
                options |= dict.fromkeys(("max_length_q", "max_length_k"), query_states.shape[1])
        return attend(query_states, key_states, value_states, attention_mask, *args, **options)

    return attend_by_document


@torch.compiler.disable  # it reads from the device, as transformers' unpadding does
def _documents(positions: Tensor | None, mask: Tensor) -> Tensor | None:
    if positions is None or positions.shape not in (mask.shape, mask[:1].shape):
        return None
    return documents_by_position(positions.expand_as(mask), mask.bool(), None)


def _or_ours(is_available: Callable[[], bool]) -> Callable[[bool], bool]:
    @functools.wraps(is_available)
    def answer(kernels_fallback_ok: bool = False) -> bool:
        return kernels_fallback_ok or is_available()

    return answer
