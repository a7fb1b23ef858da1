"""Compiled FlexAttention, with the sinks applied through its differentiable LSE."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ..cases import Case, Unsupported
from .fold import Attend

BLOCK = 128


def build(case: Case, sinks: bool = True, tuned: bool = False) -> Attend:
    configure_compiler()
    mask, scale = block_mask(case), case.scale
    mode = "max-autotune-no-cudagraphs" if tuned else None
    compiled = torch.compile(attend, fullgraph=True, dynamic=False, mode=mode)
    return lambda q, k, v, sink_logits: compiled(q, k, v, sink_logits if sinks else None, mask, scale)


def as_transformers_calls_it(case: Case) -> Attend:
    """`attn_implementation="flex_attention"`, which compiles the kernel and applies the sinks outside it."""
    from transformers.integrations.flex_attention import flex_attention_forward

    if case.device == "cpu":
        raise Unsupported("transformers refuses sinks with FlexAttention on a CPU")
    configure_compiler()
    mask, scale = block_mask(case), case.scale
    module: Any = SimpleNamespace(training=True)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        # A model holds its sinks in its own dtype. Wider ones would widen the rescaled output too.
        return flex_attention_forward(module, q, k, v, mask, scaling=scale, s_aux=sinks.to(q.dtype))[0]

    return attend


def configure_compiler() -> None:
    import torch._dynamo
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 256  # Every case is a static shape of the same function.
    torch._functorch.config.donated_buffer = False  # The backward is repeated over one forward.


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: BlockMask | None, scale: float) -> Any:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if sinks is None:
        return flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True).transpose(1, 2)
    out, aux = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, return_aux=AuxRequest(lse=True))
    lse: Any = aux.lse
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype).transpose(1, 2)


def block_mask(case: Case) -> BlockMask:
    """What `create_block_mask` returns, without evaluating every (query, key) pair."""
    case.require_one_length()
    first, tokens, window = case.first_keys(), case.shape[1], case.window

    def causal(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    def sliding(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < window)  # type: ignore[operator]

    def documents(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (key >= first[b, query])

    key_starts = torch.arange(0, tokens, BLOCK, device=case.device)
    query_starts = key_starts[:, None]
    query_ends = query_starts + BLOCK - 1
    # `first` never decreases along a row, so a block's first and last query bound it.
    touched = (key_starts <= query_starts) & (key_starts + BLOCK > first[:, query_starts])
    whole = (key_starts < query_starts) & (key_starts >= first[:, query_ends.clamp(max=tokens - 1)])
    whole &= query_ends < tokens
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~whole),
        *_listed(whole),
        BLOCK_SIZE=BLOCK,
        mask_mod=documents if case.layout != "dense" else sliding if window else causal,
        seq_lengths=(tokens, tokens),
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """[B, query blocks, key blocks] flags as each query block's count and indices, shared by all heads."""
    flags = blocks[:, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int().contiguous()
