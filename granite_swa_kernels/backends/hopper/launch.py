"""Turns a problem into launches of this backend's kernels."""

import threading
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import device, dispatch, tables
from ..common import arguments, decoding, rows
from ..common.arguments import View, contiguous, tile_count, view
from ..common.decoding import Chunks, Decoder, Prefiller, Tensors
from ..common.launching import launch
from ..common.visibility import Batching, Sizes
from ..problem import NARROW, CacheProblem, Gradients, Problem
from ..recording import each_call, fixed, step
from ..triton.cache_launch import merge_chunks
from .dq_sum import end_dq
from .full_backward import full_backward
from .full_forward import full_forward
from .options import FULL_BACKWARD, FULL_FORWARD, WINDOW_BACKWARD, WINDOW_FORWARD
from .window_backward.kernel import window_backward
from .window_backward.keys import zero_unseen
from .window_forward import window_forward

_thread = threading.local()
_PLAIN = NVMMASharedLayout(0, 32)
_LAYOUTS = {size: NVMMASharedLayout(128, 8 * size, rank=4) for size in (2, 4)}
_GROUPED = NVMMASharedLayout(128, 16, rank=5)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Leaves out checks that `view` has made. They would tie the plan to this call's sizes."""


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    many_rows = problem.q.shape[-3] * problem.group > tables.FEW_ROWS  # `auto` gives fewer to triton
    if many_rows and (cached := decoding.as_cached(problem)) is not None:
        return kvcache(cached, out, lse)
    sizes = arguments.sizes(problem)
    q, k, v, o = map(view, (problem.q, problem.k, problem.v, out))
    count = tile_count(problem, sizes.batch, sizes.q_len, _forward_tile(problem)[0])
    _forward(problem, Tensors(q, k, v, o, lse), arguments.batching(problem), sizes, count)


def kvcache(problem: CacheProblem, out: Tensor, lse: Tensor) -> None:
    prefiller = Prefiller(*_forward_tile(problem), group=1, blocks_an_sm=1, launch=_prefill)
    decoding.run(problem, out, lse, _decoder(problem), prefiller)


def has_chunks(problem: CacheProblem) -> bool:
    return decoding.has_chunks(problem, _decoder(problem).rows)


def _decoder(problem: CacheProblem) -> Decoder:
    decoder: Decoder = dispatch.decoding(problem).launchers().decoder(problem)
    return decoder


def _prefill(problem: CacheProblem, tensors: Tensors, chunks: Chunks) -> None:
    batching, sizes = decoding.batching(problem, chunks), decoding.sizes(problem)
    _forward(problem, tensors, batching, sizes, chunks.most_entries, chunks.partials)
    merge_chunks(problem, tensors, chunks)


def _forward_tile(problem: Problem | CacheProblem) -> tuple[int, int]:
    """Its queries and its keys, which are as many as the registers hold."""
    if problem.width <= NARROW:
        return 64, 64
    consumers = tables.options(FULL_FORWARD, problem, "full").CONSUMERS
    return 64 * consumers, 64 if consumers * problem.q.shape[-1] > 256 else 128


def _forward(
    problem: Problem | CacheProblem,
    tensors: Tensors,
    batching: Batching,
    sizes: Sizes,
    count: int,
    partials: Tensor | None = None,
) -> None:
    """For at most `count` tiles of each head."""
    q, k, v, o, lse = tensors
    results, items = (lse, contiguous(problem.sinks)), count * sizes.heads * problem.group
    shared = batching, problem.scale, *sizes, problem.group
    if problem.width <= NARROW:
        options = tables.options(WINDOW_FORWARD, problem, "window")._asdict()
        operands = *map(_descriptor, (q, k, v, o)), k, v, o, *results
        _launch(window_forward, items, *operands, *_arrival_counter(problem, lse, 2**18), *shared, **options)
    else:
        full, (_, keys) = tables.options(FULL_FORWARD, problem, "full"), _forward_tile(problem)
        descriptors = _descriptor(q), _descriptor(k, keys), _descriptor(v, keys), _descriptor(o)
        counter = _counter(lse) if batching.chunks is None else None  # the list of chunks has one
        options = full._asdict() | {"k_view": None if batching.table is None else k, "partials": partials}
        _launch(full_forward, items, *descriptors, v, o, *results, counter, *shared, **options)


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> None:
    stats = arguments.empty_statistics(lse)
    if problem.width <= NARROW:
        _window_backward(problem, contiguous(lse), view(dout), contiguous(dlse), stats, grads)
    else:
        _full_backward(problem, view(out), contiguous(lse), view(dout), contiguous(dlse), stats, grads)
    arguments.launch_sink_gradient(problem.sinks, lse, stats, grads.dsinks)


def _window_backward(
    problem: Problem, lse: Tensor, dout: View, dlse: Tensor | None, stats: Tensor, grads: Gradients
) -> None:
    sizes, batching, dim = arguments.sizes(problem), arguments.batching(problem), problem.q.shape[-1]
    if problem.packed or problem.q_offsets is not None or sizes.lo > 0 or sizes.q_len + sizes.hi <= sizes.k_len:
        blocks = tile_count(problem, sizes.batch, sizes.k_len, 128)
        launch(zero_unseen, blocks, grads.dk, grads.dv, batching, *sizes, dim)
    q, k, v, dq, dk, dv = map(view, (problem.q, problem.k, problem.v, *grads[:3]))
    options = tables.options(WINDOW_BACKWARD, problem, "window")._asdict()
    dq_columns = 64 if options["SPREAD"] else fixed(dim)
    descriptors = (
        *(_two_heads(x, problem.group, columns) for x, columns in ((q, 64), (dout, 64), (dq, dq_columns))),
        *(_descriptor(x, rows) for x, rows in ((k, 32), (v, 32), (dk, 16), (dv, 16))),
    )
    items = tile_count(problem, sizes.batch, sizes.q_len, 32) * sizes.heads
    shared = batching, problem.scale, *sizes, problem.group
    tensors = *descriptors, dq, k, v, dk, dv, lse, dlse, stats
    _launch(window_backward, items, *tensors, *_arrival_counter(problem, lse, 2**16), *shared, consumers=3, **options)


def _full_backward(
    problem: Problem, out: View, lse: Tensor, dout: View, dlse: Tensor | None, stats: Tensor, grads: Gradients
) -> None:
    sizes, options = arguments.sizes(problem), tables.options(FULL_BACKWARD, problem, "full")._asdict()
    heads, dim = problem.q.shape[-2:]
    dq_sum = lse.new_empty(*lse.shape, dim)
    blocks = rows.blocks(lse)
    words = lse.new_zeros(2, dtype=torch.int32)  # the counter of work, and whether an LSE is huge
    launch(rows.row_statistics, blocks, out, dout, lse, dlse, stats, dq_sum, heads, sizes.q_len, dim, words)

    # The first tile of keys takes twice the mean time. With few tiles for each SM, the query heads get a block each.
    key_tiles = tile_count(problem, sizes.batch, sizes.k_len, 128)
    apart = problem.group > 1 and key_tiles * sizes.heads < 1.5 * device.current().processors
    results = [x.new_empty(*x.shape[:-2], heads, dim) if apart else x for x in (grads.dk, grads.dv)]
    inputs = view(problem.q), view(problem.k), view(problem.v), dout
    dq = _sums(dq_sum)
    descriptors = *map(_descriptor, inputs), dq, _pairs(stats, sizes.q_len)
    shared = arguments.batching(problem), problem.scale, *sizes, problem.group, 1 if apart else 0
    items = key_tiles * (heads if apart else sizes.heads)
    _launch(full_backward, items, *descriptors, *inputs, *map(view, results), words, *shared, **options)

    launch(end_dq, blocks, dq_sum, view(grads.dq), problem.scale, heads, sizes.q_len, dim)
    if apart:
        for parts, total in zip(results, (grads.dk, grads.dv), strict=True):
            step(_sum_group, parts, problem.group, total)


def _sum_group(parts: Tensor, group: int, total: Tensor) -> None:
    torch.sum(torch.unflatten(parts, -2, (-1, group)), -2, out=total)


def _sums(dq_sum: Tensor) -> TensorDescriptor:
    """64 columns of 64 queries' float32 dQ at a time."""
    *batch, heads, tokens, dim = dq_sum.shape
    shape, strides = [batch[0] if batch else 1, heads, tokens, dim], [heads * tokens * dim, tokens * dim, dim, 1]
    return _Descriptor(dq_sum, shape, strides, [1, 1, 64, 64], _LAYOUTS[4])


def _pairs(stats: Tensor, q_len: int) -> TensorDescriptor:
    """The statistics of 64 queries at a time."""
    pitch = stats.stride()[-3]
    return _Descriptor(stats, [stats.numel() // pitch, 2 * q_len], [pitch, 1], [1, 128], _PLAIN)


def _launch(kernel: Any, items: int, *args: Any, consumers: int = 2, **options: Any) -> None:
    """One block for each SM. Its warpgroups start with equal parts of the registers, and then share them out anew."""
    step(_start_thread, args[0].base)
    registers = 512 // (options.get("CONSUMERS", consumers) + 1) // 8 * 8
    launch(kernel, _blocks(items), *args, maxnreg=registers, **options)


def _blocks(items: int) -> int:
    return each_call(min, items, device.current().processors)


def _start_thread(like: Tensor) -> None:
    """Triton encodes descriptors before it gives a new thread its CUDA context. Any launch of torch's does that."""
    if not hasattr(_thread, "started"):
        _counter(like)
        _thread.started = True


def _counter(like: Tensor) -> Tensor:
    return like.new_zeros(1, dtype=torch.int32)


def _arrival_counter(problem: Problem | CacheProblem, lse: Tensor, least: int) -> tuple[Tensor, int]:
    """For `ranges.share`. Zeroing the counter takes a launch, so only calls with `least` elements of q an SM do.

    On an H100 those ran for 70 us or more.
    """
    count_blocks = problem.q.numel() >= least * device.current().processors
    return (lse.new_zeros(1), 1) if count_blocks else (lse, 0)


def _descriptor(x: View, rows: int = 64) -> TensorDescriptor:
    *batch, tokens, heads, dim = x.data.shape
    shape = [batch[0] if batch else 1, heads, tokens, dim]
    block = [1, 1, rows, fixed(dim)]
    return _Descriptor(x.data, shape, [x.batch, x.head, x.token, 1], block, _LAYOUTS[x.data.element_size()])


def _two_heads(x: View, group: int, columns: int) -> TensorDescriptor:
    """16 tokens of two heads at a time. A group has an axis of its own, so that a tile never reaches into the next."""
    *batch, tokens, heads, dim = x.data.shape
    shape = [batch[0] if batch else 1, heads // group, group, tokens, dim]
    return _Descriptor(x.data, shape, [x.batch, group * x.head, x.head, x.token, 1], [1, 1, 2, 16, columns], _GROUPED)
