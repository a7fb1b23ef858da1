"""The Hopper backend: warp-specialised Gluon kernels for sm_90."""

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import device, tables
from .. import triton as triton_backend
from ..common import arguments
from ..common.arguments import View, contiguous, tile_count, view
from ..problem import Gradients, Problem
from .backward_keys import backward_keys
from .dq_sum import BLOCK, begin_dq, end_dq
from .full_forward import full_forward
from .window import window_backward_queries, window_forward

_PLAIN = NVMMASharedLayout(0, 32)
_LAYOUTS = {size: NVMMASharedLayout(128, 8 * size, rank=4) for size in (2, 4)}


def refusal(problem: Problem) -> str | None:
    dim, v_dim = problem.q.shape[-1], problem.v.shape[-1]
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, and q is {problem.q.dtype}"
    if dim not in (64, 128) or v_dim != dim:
        return f"it takes head dims that are both 64 or both 128, and these are {dim} and {v_dim}"
    if problem.dropout_p or problem.softcap is not None:
        return "it has no dropout or softcap"
    if problem.scale < arguments.MIN_SCALE:
        return f"it needs a positive scale, not {problem.scale}"
    return None


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if not problem.q.numel() or not problem.k.numel():  # TMA cannot describe an empty tensor
        return triton_backend.forward(problem, out, lse)
    sizes = arguments.sizes(problem)
    q, k, v, o = map(view, (problem.q, problem.k, problem.v, out))
    results = lse, contiguous(problem.sinks)
    shared = arguments.batching(problem), problem.scale, *sizes, problem.group
    heads = sizes.heads * problem.group
    if problem.width <= tables.NARROW:
        grid = _grid(tile_count(problem, sizes.batch, sizes.q_len, 64) * heads)
        options = tables.entry(problem, "window")["hopper.forward"]
        window_forward[grid](*map(_descriptor, (q, k, v, o)), k, v, o, *results, *shared, **options, maxnreg=168)
    else:
        grid = _grid(tile_count(problem, sizes.batch, sizes.q_len, 128) * heads)
        options = tables.entry(problem, "full")["hopper.forward"]
        descriptors = _descriptor(q), _descriptor(k, 128), _descriptor(v, 128), _descriptor(o)
        full_forward[grid](*descriptors, v, o, *results, _counter(lse), *shared, **options, maxnreg=168)


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    narrow = problem.width <= tables.NARROW
    repeatable = narrow or not torch.are_deterministic_algorithms_enabled()  # the float32 dQ is summed in any order
    if not problem.q.numel() or not problem.k.numel() or not repeatable:
        return triton_backend.backward(problem, out, lse, dout, dlse, grads)
    sizes = arguments.sizes(problem)
    entry = tables.entry(problem, "window" if narrow else "full")
    views = q, k, v, do, dk, dv = [view(x) for x in (problem.q, problem.k, problem.v, dout, grads.dk, grads.dv)]
    dq = view(grads.dq)
    lse, dlse = lse.contiguous(), contiguous(dlse)
    stats = arguments.empty_statistics(lse)
    shared = arguments.batching(problem), problem.scale, *sizes, problem.group
    heads, dim = problem.q.shape[-2:]
    inputs = [_descriptor(x) for x in (q, k, v, do)]
    pitch = stats.stride(-3)
    pairs = TensorDescriptor(stats, [stats.numel() // pitch, 2 * sizes.q_len], [pitch, 1], [1, 128], _PLAIN)
    keys_grid = _grid(tile_count(problem, sizes.batch, sizes.k_len, 128) * sizes.heads)
    if narrow:
        grid = _grid(tile_count(problem, sizes.batch, sizes.q_len, 64) * heads)
        window_backward_queries[grid](
            *inputs, _descriptor(dq), k, v, dq, lse, dlse, stats, *shared, **entry["hopper.dq"], maxnreg=168
        )
        results = _descriptor(dk), _descriptor(dv), None
        backward_keys[keys_grid](
            *inputs, *results, *views, pairs, _counter(lse), *shared, **entry["hopper.dkv"], maxnreg=168
        )
    else:
        dq_sum = lse.new_empty(*lse.shape, dim)
        grid = (lse.numel() // sizes.q_len * -(-sizes.q_len // BLOCK.value),)
        begin_dq[grid](view(out), do, lse, dlse, stats, dq_sum, heads, sizes.q_len, dim)
        results = None, None, _descriptor(view(dq_sum.transpose(-2, -3)), columns=64)
        backward_keys[keys_grid](
            *inputs, *results, *views, pairs, _counter(lse), *shared, **entry["hopper.dkv"], maxnreg=168
        )
        end_dq[grid](dq_sum, dq, problem.scale, heads, sizes.q_len, dim)
    arguments.launch_sink_gradient(problem, stats, grads.dsinks)


def _grid(items: int) -> tuple[int]:
    return (min(items, device.current().processors),)


def _counter(like: Tensor) -> Tensor:
    return like.new_zeros(1, dtype=torch.int32)


def _descriptor(x: View, rows: int = 64, columns: int | None = None) -> TensorDescriptor:
    *batch, tokens, heads, dim = x.data.shape
    shape = [batch[0] if batch else 1, heads, tokens, dim]
    block = [1, 1, rows, columns or dim]
    return TensorDescriptor(x.data, shape, [x.batch, x.head, x.token, 1], block, _LAYOUTS[x.data.element_size()])
