"""torch's kernels behind one pair of signatures. All tensors are contiguous, and laid out as the ops' are.

`forward(problem)` gives `out` and the LSE without sinks. A row with no key has zeros and an infinite LSE.
`backward(problem, out, lse, dout)` gives dq, dk and dv.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from ..problem import UNBOUNDED, Problem
from ..recording import fixed, setting
from . import cpu, cudnn

aten = torch.ops.aten
Tensors = tuple[Tensor, ...]


class Library(NamedTuple):
    forward: Callable[[Problem], Tensors]
    backward: Callable[[Problem, Tensor, Tensor, Tensor], Tensors]


def library_for(problem: Problem) -> Library | None:
    """cuDNN on the GPUs where it is the faster by far, else FlashAttention-2. `sdpa_kernel` can turn either off."""
    q, k = problem.q, problem.k
    if not q.is_cuda:
        return FLASH if q.device.type == "cpu" else None
    switches = setting(cuda.cudnn_sdp_enabled), setting(cuda.flash_sdp_enabled)
    sizes = fixed(q.shape[-2]), fixed(k.shape[-2]), fixed(q.shape[-1])
    has_cudnn, has_flash = _usable(q.device, q.dtype, *sizes, switches)
    plain = has_cudnn and not problem.packed and problem.left == UNBOUNDED
    if plain and q.shape[1] == k.shape[1] and q.shape[1] >= 64 and cudnn.is_worth_a_plan(problem):
        return CUDNN
    return FLASH if has_flash else None


@functools.lru_cache(maxsize=64)
def _usable(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, switches: tuple[bool, bool]
) -> tuple[bool, bool]:
    """What torch's own checks say of a training call with these heads."""
    with torch.inference_mode(False), torch.enable_grad():
        q, k = (torch.empty(1, n, 128, dim, dtype=dtype, device=device, requires_grad=True) for n in (heads, kv_heads))
        call = cuda.SDPAParams(q, k, k, None, 0.0, True, True)
        wanted = cudnn.is_fastest(device) and cudnn.is_sound()
        return wanted and cuda.can_use_cudnn_attention(call), cuda.can_use_flash_attention(call)


def _cudnn_forward(problem: Problem) -> Tensors:
    q, k, v = _swapped(problem.q, problem.k, problem.v)
    attend = aten._scaled_dot_product_cudnn_attention.default
    out, lse, *_ = attend(q, k, v, None, True, 0.0, problem.right == 0, scale=problem.scale)
    return out.transpose(1, 2), lse.squeeze(3)


def _cudnn_backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor) -> Tensors:
    tensors = *_swapped(dout, problem.q, problem.k, problem.v, out), lse.unsqueeze(3)
    seed, tokens = lse.new_empty((), dtype=torch.int64), problem.q.shape[1]  # read only with dropout
    options = None, None, None, tokens, tokens, 0.0, problem.right == 0
    differentiate = aten._scaled_dot_product_cudnn_attention_backward.default
    return _swapped(*differentiate(*tensors, seed, seed, *options, scale=problem.scale))


def _swapped(*tensors: Tensor) -> Tensors:
    return tuple(x.transpose(1, 2) for x in tensors)


def _flash_forward(problem: Problem) -> Tensors:
    attend = aten._flash_attention_forward.default if problem.q.is_cuda else cpu.flash_attention_forward
    return tuple(attend(problem.q, problem.k, problem.v, *_flash_sizes(problem), False, **_flash_options(problem))[:2])


def _flash_backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor) -> Tensors:
    differentiate = aten._flash_attention_backward.default if problem.q.is_cuda else cpu.flash_attention_backward
    tensors = dout, problem.q, problem.k, problem.v, out, lse.nan_to_num(math.nan, math.inf, math.inf)
    seed = lse.new_empty(2, dtype=torch.uint64)  # read only with dropout
    return tuple(differentiate(*tensors, *_flash_sizes(problem), seed, seed, **_flash_options(problem)))


def _flash_sizes(problem: Problem) -> tuple[Tensor | None, Tensor | None, int, int, float, bool]:
    """The sequences, a bound on their lengths, the dropout and causality. A bound of 1 would mean 1 query in each."""
    q_len, k_len = problem.q.shape[-3], problem.k.shape[-3]
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        return None, None, q_len, k_len, 0.0, problem.right == 0
    cu_q, cu_k = _covering(problem.cu_seqlens_q, q_len), _covering(problem.cu_seqlens_k, k_len)
    # The kernels write only the rows in a sequence. So the others form four more, with no keys or with no queries.
    cu_q, cu_k = torch.cat([cu_q[:2], cu_q[1:], cu_q[-1:]]), torch.cat([cu_k[:1], cu_k[:-1], cu_k[-2:]])
    return cu_q, cu_k, max(q_len, 2), k_len, 0.0, problem.right == 0


def _covering(cu: Tensor, total: int) -> Tensor:
    """From 0 to `total` and in order, whatever it held: the kernels trust it."""
    ends = torch.nn.functional.pad(cu.clamp(0, total), (1, 1), value=total)
    ends[:1].zero_()
    return ends.cummax(0).values.int()


def _flash_options(problem: Problem) -> dict[str, Any]:
    window = problem.left < UNBOUNDED
    return {
        "scale": problem.scale,
        "window_size_left": problem.left if window else None,
        "window_size_right": 0 if window else None,
    }


CUDNN, FLASH = Library(_cudnn_forward, _cudnn_backward), Library(_flash_forward, _flash_backward)
