"""What `hf/capture.py` uses of `torch.cuda`, for CPU tensors.

A graph repeats the ops that it recorded, with the same numbers, on the same memory, and keeps none of the caller's
alive. A capture computes nothing. The rest asserts torch's rules, and fails as torch 2.11 does.
"""

import contextlib
import itertools
import math
import threading
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Pointer:
    def __init__(self, x):
        self.memory, self.dtype = StorageWeakRef(x.untyped_storage()), x.dtype
        self.address, self.view = x.untyped_storage().data_ptr(), (x.storage_offset(), x.shape, x.stride())

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.memory.cdata)
        if storage is None or storage.data_ptr() != self.address:
            raise StaleError("the graph points to memory that was freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class StaleError(BaseException):
    """A GPU would raise nothing, so the product must not be able to catch this."""


class Node(NamedTuple):
    op: object
    arguments: tuple
    results: list  # None for one that is a view or an argument


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.overwritten, self.invalid = [], [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if READS & set(op.tags) and (op is not torch.ops.aten.index.Tensor or given[1].dtype == torch.bool):
            self.invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for declared, value in zip(op._schema.arguments, args, strict=False):
            if declared.alias_info is not None and declared.alias_info.is_write:
                self.overwritten += [(x, x.clone()) for x in tree_leaves(value)]
        out, old = op(*args, **kwargs), {x.untyped_storage().data_ptr() for x in given}
        tensors = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        results = [None if x.untyped_storage().data_ptr() in old else x for x in tensors]
        if op._schema.is_mutable or any(x is not None for x in results):
            self.nodes.append(Node(op, tree_map_only(torch.Tensor, Pointer, (args, kwargs)), results))
        return out

    def undo(self):
        for x, before in reversed(self.overwritten):
            x.copy_(before)
        self.overwritten.clear()
        for x in (x for node in self.nodes for x in node.results if x is not None):
            x.fill_(math.nan if x.is_floating_point() else 1)


class Stream:
    def __init__(self, device=None, priority=0):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Generator:
    def __init__(self):
        self.state = SimpleNamespace(marked=False)

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return SimpleNamespace(marked=False)

    def draw(self):
        if self.state.marked:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")


class StandInCuda:
    Stream, device = Stream, contextlib.nullcontext

    def __init__(self):
        self.default_generators, self.default_stream, self.thread = [Generator()], Stream(), threading.local()
        self.memory = SimpleNamespace(_cuda_endAllocateToPool=self.end_routing)
        self.pools, self.routed, self.graphs = itertools.count(), set(), weakref.WeakSet()
        self.used_pools, self.while_beginning = set(), lambda: None

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.thread.stream = before

    def is_current_stream_capturing(self):
        return getattr(self.thread, "capturing", None) is self.current_stream()

    def graph_pool_handle(self):
        return next(self.pools)

    def end_routing(self, device, pool):
        if pool not in self.routed:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.routed.remove(pool)

    def CUDAGraph(self):
        return Graph(self)


class Graph:
    def __init__(self, cuda):
        self.cuda, self.nodes = cuda, None

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert cuda.current_stream() is not cuda.default_stream
        assert capture_error_mode == "thread_local"
        assert not cuda.routed, "another capture is under way"
        assert pool not in cuda.used_pools or any(x.pool() == pool for x in cuda.graphs), "its pool is gone"
        self._pool, self.state, self.recorder = pool, cuda.default_generators[0].state, Recorder()
        self.state.marked, cuda.thread.capturing = True, cuda.current_stream()
        cuda.routed.add(pool), cuda.used_pools.add(pool)
        cuda.while_beginning()
        self.recorder.__enter__()

    def capture_end(self):
        assert self.cuda.is_current_stream_capturing()
        self.cuda.thread.capturing = None
        recorder = vars(self).pop("recorder")
        recorder.__exit__(None, None, None)
        recorder.undo()
        if recorder.invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.cuda.end_routing(None, self._pool)
        self.nodes, self.state.marked = recorder.nodes, False
        self.cuda.graphs.add(self)

    def pool(self):
        return self._pool

    def reset(self):
        self.nodes = None
        self.cuda.graphs.discard(self)

    def replay(self):
        for op, arguments, results in self.nodes:
            args, kwargs = tree_map_only(Pointer, Pointer.tensor, arguments)
            tensors = [x for x in tree_leaves(op(*args, **kwargs)) if isinstance(x, torch.Tensor)]
            for target, x in zip(results, tensors, strict=True):
                if target is not None:
                    target.copy_(x)
