"""Turns the ops' arguments into a `Problem`, or raises an error that names the argument and its values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.problem import MAX_HEAD_DIM, MAX_OFFSET, MAX_TOKENS, UNBOUNDED, Problem, RopeProblem
from ..backends.recording import fixed
from .arguments import Attention, KVCache, Rope, problem_from

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
_MAX_FACTOR = 1e38  # float32 holds it, also in base 2
_LAYOUTS = ("[batch, tokens, heads, head dim]", "[tokens, heads, head dim]")  # dense, packed


def checked_problem(a: Attention) -> Problem:
    """Reads shapes and options only, never a tensor's contents, so it does not wait for the device."""
    q, k, device = a.q, a.k, a.q.device
    packed = a.cu_seqlens_q is not None or a.cu_seqlens_k is not None
    _check_qkv(q, k, a.v, packed)
    if a.sinks is not None:
        check_sinks(a.sinks, q)
    if packed:
        _check_packing(a.cu_seqlens_q, a.cu_seqlens_k, device)
        if a.key_mask is not None or a.q_offsets is not None or a.q_offset is not None:
            raise ValueError("key_mask and q_offset do not apply to packed sequences")
    if a.key_mask is not None:
        check_tensor("key_mask", a.key_mask, (torch.bool,), device, (k.shape[:2],))
    if a.q_offsets is not None:
        check_tensor("q_offset", a.q_offsets, INTEGERS, device, ((), q.shape[:1]))
    if a.q_offset is not None and abs(a.q_offset) > MAX_OFFSET:
        raise ValueError(f"q_offset must be between {-MAX_OFFSET} and {MAX_OFFSET}, got {a.q_offset}")
    if not 0 <= a.dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {a.dropout_p}")
    if a.batch_invariant:
        check_invariant(q, dropout_p=a.dropout_p or None)
    if a.dropout_p:
        if a.seed is None:
            raise ValueError(f"dropout_p={a.dropout_p} needs a seed")
        check_tensor("seed", a.seed, (torch.int64,), device, ((),))
    problem: Problem = problem_from(
        Problem,
        a,
        seed=a.seed if a.dropout_p else None,
        q_offset=k.shape[-3] - q.shape[-3] if a.q_offset is None else a.q_offset,
        deterministic=a.deterministic or a.batch_invariant,
        training=a.training or hasattr(a, "dout"),
        has_dlse=getattr(a, "dlse", None) is not None,
        **checked_scoring(a),
    )
    return problem


def check_results(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> None:
    """Checks what the backward pass is given beside the problem."""
    q = problem.q
    shapes = ((*q.shape[:-1], problem.v.shape[-1]),)
    check_tensor("out", out, (q.dtype,), q.device, shapes)
    check_tensor("dout", dout, (q.dtype,), q.device, shapes)
    _check_lse("lse", lse, out)
    if dlse is not None:
        _check_lse("dlse", dlse, out)


def check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor | None) -> None:
    """Checks the arguments of `merge_attention`."""
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must be of equal length, at least 1, got {len(outs)} and {len(lses)}")
    first = outs[0]
    check_tensor("outs[0]", first, FLOATS, first.device)
    if first.ndim not in (3, 4):
        raise ValueError(f"outs[0] must be [batch, tokens, heads, head dim] or packed, got shape {list(first.shape)}")
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{index}]", out, (first.dtype,), first.device, (first.shape,))
        _check_lse(f"lses[{index}]", lse, out)
    if sinks is not None:
        check_sinks(sinks, first)


def checked_rope_problem(a: Rope) -> RopeProblem:
    q, k, cos, sin = a.q, a.k, a.cos, a.sin
    device, q_shape, k_shape = q.device, q.shape, k.shape
    check_tensor("q", q, FLOATS, device)
    check_tensor("k", k, (q.dtype,), device)
    if len(q_shape) != 4 or len(k_shape) != 4 or q_shape[:2] != k_shape[:2] or q_shape[3] != k_shape[3]:
        raise ValueError(
            "q and k must be [batch, tokens, heads, head dim] and may differ only in heads, "
            f"got shapes {list(q_shape)} and {list(k_shape)}"
        )
    batch, tokens, _, dim = q_shape
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise ValueError(f"q's head dim must be a multiple of 2 up to {MAX_HEAD_DIM}, got {dim}")
    shapes = (1, tokens, dim // 2), (batch, tokens, dim // 2)
    check_tensor("cos", cos, FLOATS, device, shapes)
    check_tensor("sin", sin, FLOATS, device, shapes)
    return RopeProblem(q, k, cos, sin, -1.0 if a.inverse else 1.0)


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    shapes: tuple[tuple[int, ...], ...] = (),
) -> None:
    """Requires one of `dtypes`, the device, and one of `shapes` if any are given."""
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")
    if shapes and tensor.shape not in shapes:
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name} must have shape {wanted}, got {list(tensor.shape)}")


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    check_tensor("sinks", sinks, FLOATS, q.device)
    heads = q.shape[-2]
    if sinks.shape != (heads,):
        hint = ""
        if sinks.shape == (q.shape[-3],):
            hint = (
                f". The layout here is {_LAYOUTS[q.ndim == 3]}, and {list(q.shape)} seems to have its heads first: "
                "transpose q, k and v, or call scaled_dot_product_attention"
            )
        raise ValueError(f"sinks must have shape [{heads}], one for each query head, got {list(sinks.shape)}{hint}")


def check_invariant(q: Tensor, **excluded: object) -> None:
    """Refuses what no backend could make batch-invariant. Each of `excluded` must be None."""
    if q.element_size() != 2:
        raise TypeError(f"batch_invariant=True needs bfloat16 or float16, and q is {q.dtype}")
    for name, value in excluded.items():
        if value is not None:
            raise ValueError(f"batch_invariant=True cannot hold with {name}={value}: leave one of the two out")


def _check_lse(name: str, lse: Tensor, out: Tensor) -> None:
    *batch, tokens, heads, _ = out.shape
    check_tensor(name, lse, (torch.promote_types(out.dtype, torch.float32),), out.device, ((*batch, heads, tokens),))


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    check_heads("q", q, FLOATS, q.device, packed)
    check_keys(q, "k", k, "v", v, (q.dtype,), packed)
    if q.shape[:-3] != k.shape[:-3]:
        raise ValueError(f"q and k must have the same batch size, got {q.shape[0]} and {k.shape[0]}")


def check_heads(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device, packed: bool) -> None:
    check_tensor(name, x, dtypes, device)
    shape = x.shape
    if len(shape) != 4 - packed:
        raise ValueError(f"{name} must be {_LAYOUTS[packed]}, got shape {list(shape)}")
    fixed(shape[-2]), fixed(shape[-1])  # a model has few of these, and a plan then needs no other test of them
    if shape[-1] % 8 or not 0 < shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head dim must be a multiple of 8 up to {MAX_HEAD_DIM}, got {shape[-1]}")
    if shape[-3] > MAX_TOKENS:
        raise ValueError(f"{name} may have at most {MAX_TOKENS} tokens, got {shape[-3]}")


def check_keys(
    q: Tensor, k_name: str, k: Tensor, v_name: str, v: Tensor, dtypes: tuple[torch.dtype, ...], packed: bool
) -> None:
    """Checks keys and values against each other and against q, in all but the batch size."""
    device, q_shape, k_shape = q.device, q.shape, k.shape
    check_heads(k_name, k, dtypes, device, packed)
    check_heads(v_name, v, (k.dtype,), device, packed)
    if k_shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"{k_name} and {v_name} may differ only in head dim, got shapes {list(k_shape)} and {list(v.shape)}"
        )
    if q_shape[-1] != k_shape[-1]:
        raise ValueError(f"q and {k_name} must have the same head dim, got {q_shape[-1]} and {k_shape[-1]}")
    if q_shape[-2] == 0 or k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(
            f"q's {q_shape[-2]} heads must be a positive multiple of {k_name}'s {k_shape[-2]}; "
            f"both are {_LAYOUTS[packed]}"
        )
    if q_shape[-3] * (q_shape[-2] // k_shape[-2]) > UNBOUNDED:
        raise ValueError(f"q's tokens times its heads per key head may be at most {UNBOUNDED}, got {list(q_shape)}")


def _check_packing(cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, device: torch.device) -> None:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be given together")
    check_cu_seqlens_q(cu_seqlens_q, device)
    check_tensor("cu_seqlens_k", cu_seqlens_k, INTEGERS, device, (cu_seqlens_q.shape,))


def check_cu_seqlens_q(cu_seqlens_q: Tensor, device: torch.device) -> None:
    check_tensor("cu_seqlens_q", cu_seqlens_q, INTEGERS, device)
    if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape [sequences + 1], got {list(cu_seqlens_q.shape)}")


def checked_scoring(a: Attention | KVCache) -> dict[str, Any]:
    """The reach and the scale, with their defaults."""
    if a.scale is not None and not abs(a.scale) < math.inf:
        raise ValueError(f"scale must be finite, got {a.scale}")
    if a.softcap is not None and not 0 < a.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {a.softcap}")
    scale, softcap = a.q.shape[-1] ** -0.5 if a.scale is None else a.scale, a.softcap
    if abs(scale) > _MAX_FACTOR or (softcap is not None and max(softcap, abs(scale) / softcap) > _MAX_FACTOR):
        raise ValueError(f"scale, softcap and their ratio may be at most {_MAX_FACTOR}, got {scale} and {softcap}")
    return {"left": _reach("left", a.left), "right": _reach("right", a.right), "scale": scale}


def _reach(name: str, reach: int | None) -> int:
    if reach is None:
        return UNBOUNDED
    if reach < 0:
        raise ValueError(f"{name} must be at least 0, or None, got {reach}")
    return min(reach, UNBOUNDED)
