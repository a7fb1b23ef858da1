"""Builders for the implementations that take one library call."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import granite_swa_kernels
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_varlen_func

from ..cases import Case, Unsupported
from .fold import Attend, Kernel, folded

aten = torch.ops.aten


def ours(case: Case, backend: str, batch_invariant: bool = False) -> Attend:
    options: dict[str, Any] = {"window": case.window, "scale": case.scale, "backend": backend}
    options["batch_invariant"] = batch_invariant
    if backend == "torch" and (case.layout == "padded" or (case.packed and case.window)):
        raise Unsupported("it takes no padding, and no window on packed input")
    if not case.packed:
        key_mask = case.key_mask() if case.layout == "padded" else None
        return lambda q, k, v, sinks: granite_swa_kernels.attention(q, k, v, sinks, key_mask=key_mask, **options)
    cu = case.cu_seqlens()
    options |= {"max_seqlen_q": case.longest, "max_seqlen_k": case.longest}
    return lambda q, k, v, sinks: granite_swa_kernels.attention_varlen(*_flat(q, k, v), cu, cu, sinks, **options)[None]


def our_flash_api(case: Case) -> Attend:
    window = (case.window - 1, 0) if case.window else (-1, -1)
    options: dict[str, Any] = {"softmax_scale": case.scale, "causal": True, "window_size": window}
    if case.layout == "dense":
        return lambda q, k, v, sinks: flash_attn_func(q, k, v, learnable_sink=sinks, **options)
    cu, longest = case.cu_seqlens(), case.longest

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Any:
        out = flash_attn_varlen_func(*_flat(q, k, v), cu, cu, longest, longest, learnable_sink=sinks, **options)
        return out.view(q.shape)

    return attend


def transformers(case: Case) -> Attend:
    """The stock model's eager attention."""
    from transformers.models.granite_swa.modeling_granite_swa import eager_attention_forward

    tokens = case.shape[1]
    if case.device == "cpu" and case.shape[0] * case.model.heads * tokens**2 > 2**29:
        raise Unsupported("its scores would take over 2 GiB of host memory")
    mask = _additive_mask(case)
    group = case.model.heads // case.model.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        module: Any = SimpleNamespace(num_key_value_groups=group, sinks=sinks, training=False)
        q, k, v = _heads_first(q, k, v)
        return eager_attention_forward(module, q, k, v, mask, case.scale)[0]

    return attend


def sdpa(case: Case) -> Attend:
    """`scaled_dot_product_attention`, which picks its own kernel and has no sinks."""
    options: dict[str, Any] = {"is_causal": case.length > 1, "enable_gqa": True}
    if masked := case.window or case.layout != "dense":
        if case.shape[0] * case.shape[1] ** 2 > 2**28:
            raise Unsupported("with a dense mask it would compute over 2**28 scores a head")
        options = {"attn_mask": _additive_mask(case).clamp_(min=-65504)}  # torch's value for a hidden key in cuDNN
    group = case.model.heads // case.model.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        if masked:  # With a mask, shared key heads would take the unfused path on most GPUs.
            k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        return scaled_dot_product_attention(*_heads_first(q, k, v), scale=case.scale, **options).transpose(1, 2)

    return attend


def torch_flash(case: Case, sinks: bool = True) -> Attend:
    """The FlashAttention-2 inside torch."""
    options: dict[str, Any] = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": case.scale}
    if case.window:
        options |= {"window_size_left": case.window - 1, "window_size_right": 0}

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return aten._flash_attention_forward.default(q, k, v, None, None, q.shape[1], k.shape[1], **options)[:2]

    kernel = dense if case.layout == "dense" else _packed(case, aten._flash_attention_forward.default, options)
    return folded(kernel, sinks)


def torch_cudnn(case: Case, sinks: bool = True) -> Attend:
    """cuDNN as `scaled_dot_product_attention` calls it."""
    _require_plain_causal(case)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *_heads_first(q, k, v), None, compute_log_sumexp=True, is_causal=case.length > 1, scale=case.scale
        )
        return out.transpose(1, 2), lse.squeeze(3)

    return folded(kernel, sinks)


def torch_cpu(case: Case, sinks: bool = True) -> Attend:
    """The CPU flash kernel of `scaled_dot_product_attention`."""
    _require_plain_causal(case)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *_heads_first(q, k, v), is_causal=case.length > 1, scale=case.scale
        )
        return out.transpose(1, 2), lse

    return folded(kernel, sinks)


def flash_attn(case: Case, module: str, sinks: bool = True) -> Attend:
    """FlashAttention-2 or 3, which agree on every argument used here."""
    library = importlib.import_module(module)
    if not hasattr(library, "flash_attn_func"):  # FlashAttention-4 alone also installs a `flash_attn` folder.
        raise ImportError(f"{module} has no flash_attn_func")
    window = (case.window - 1, 0) if case.window else (-1, -1)
    options = {"softmax_scale": case.scale, "causal": True, "window_size": window, "return_attn_probs": True}
    if case.layout != "dense":
        return folded(_packed(case, library.flash_attn_varlen_func, options), sinks)
    return folded(lambda q, k, v: library.flash_attn_func(q, k, v, **options)[:2], sinks)


def fa3_fwd(case: Case, sinks: bool = True) -> Attend:
    if case.window:
        raise Unsupported("this build of FlashAttention-3 has no window")
    return flash_attn(case, "fa3_fwd_interface", sinks)


def fa4(case: Case) -> Attend:
    library = importlib.import_module("flash_attn.cute")
    window = (case.window - 1, 0) if case.window else (None, None)
    options: dict[str, Any] = {"softmax_scale": case.scale, "causal": True, "window_size": window}
    if case.layout == "dense":
        return lambda q, k, v, sinks: library.flash_attn_func(q, k, v, learnable_sink=sinks, **options)[0]
    cu = case.cu_seqlens()
    options |= {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": case.longest, "max_seqlen_k": case.longest}
    varlen = library.flash_attn_varlen_func
    return lambda q, k, v, sinks: varlen(*_flat(q, k, v), learnable_sink=sinks, **options)[0].view(q.shape)


def fla(case: Case) -> Attend:
    """flash-linear-attention's softmax attention."""
    parallel_attn = importlib.import_module("fla.ops.attn").parallel_attn
    options: dict[str, Any] = {"scale": case.scale, "window_size": case.window}
    if case.layout == "dense":
        return lambda q, k, v, sinks: parallel_attn(q, k, v, sink_bias=sinks, **options)
    options["cu_seqlens"] = case.cu_seqlens().long()

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Any:
        return parallel_attn(*(x[None] for x in _flat(q, k, v)), sink_bias=sinks, **options).view(q.shape)

    return attend


def _packed(case: Case, varlen: Any, options: dict[str, Any]) -> Kernel:
    """Adapts a function with flash-attn's arguments for packed input."""
    cu, longest = case.cu_seqlens(), case.longest

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = varlen(*_flat(q, k, v), cu, cu, longest, longest, **options)
        return out[None], lse[None]

    return kernel


def _additive_mask(case: Case) -> Tensor:
    case.require_one_length()
    positions = torch.arange(case.shape[1], device=case.device)
    hidden = (positions < case.first_keys()[:, None, :, None]) | (positions > positions[:, None])
    return torch.zeros_like(hidden, dtype=case.dtype).masked_fill_(hidden, torch.finfo(case.dtype).min)


def _require_plain_causal(case: Case) -> None:
    if case.window or case.layout != "dense":
        raise Unsupported("it takes a window, padding or packing only as a dense mask")


def _flat(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
