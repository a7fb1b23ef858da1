"""torch's CPU flash kernel, behind the signatures of its FlashAttention-2 ops, which exist only on GPUs.

It runs a sequence at a time and in at least float32. A window, or unequal lengths, take a mask of queries by keys.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..eager.blocks import Band
from ..eager.masks import bias, keeping_nan

aten = torch.ops.aten


def flash_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, *sizes: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=wide)
    for own_rows, rows, keys, settings in _sequences(q, k, cu_q, cu_k, sizes[3], **options):
        out[own_rows], lse[own_rows] = 0, math.inf
        if settings:
            inputs = _for_kernel(q[rows], k[keys], v[keys])
            found = aten._scaled_dot_product_flash_attention_for_cpu.default(*inputs, **settings)
            out[rows], lse[rows] = (x.transpose(1, 2) for x in found)
    return out, lse.mT.contiguous()


def flash_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *sizes: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    cu_q, cu_k, _, _, _, causal, _, _ = sizes
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    for own_rows, rows, keys, settings in _sequences(q, k, cu_q, cu_k, causal, **options):
        dq[own_rows] = dk[keys] = dv[keys] = 0
        if settings:
            inputs = _for_kernel(dout[rows], q[rows], k[keys], v[keys], out[rows], lse.mT[rows])
            found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(*inputs, **settings)
            dq[rows], dk[keys], dv[keys] = (x.transpose(1, 2) for x in found)
    return dq, dk, dv


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _sequences(
    q: Tensor, k: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, causal: bool, **options: Any
) -> Iterator[tuple[Any, Any, Any, dict[str, Any] | None]]:
    """Each one's rows, those of them that see a key, its keys, and the kernel's settings if any row sees one."""
    batch = slice(None) if cu_q is None else None
    starts = ([0, x.shape[1]] if cu is None else cu.tolist() for x, cu in ((q, cu_q), (k, cu_k)))
    for (q_start, q_stop), (k_start, k_stop) in zip(*map(itertools.pairwise, starts), strict=True):
        keys, left = k_stop - k_start, options["window_size_left"]
        rows = min(q_stop - q_start, keys) if causal or not keys else q_stop - q_start
        mask = keeping_nan(keys, wide := torch.promote_types(q.dtype, torch.float32))
        if causal and (left is not None or rows != keys or mask is not None):
            band = Band(rows, keys, -rows if left is None else keys - rows - left, keys - rows)
            mask = bias(band, wide, q.device)[:, 0]
        settings = {
            "dropout_p": 0.0,
            "is_causal": causal and mask is None,
            "attn_mask": mask,
            "scale": options["scale"],
        }
        own_rows, seeing = slice(q_start, q_stop), slice(q_stop - rows, q_stop)
        yield (batch, own_rows), (batch, seeing), (batch, slice(k_start, k_stop)), settings if rows else None
