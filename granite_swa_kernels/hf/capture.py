"""Captures a function as a CUDA graph, beside other threads, and undoes a capture that fails.

`torch.cuda.graph` would wait for the whole device and empty the allocator's cache on each call of `generate`.
"""

import functools
import gc
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, cuda

LANES = 16  # graphs that may live at once on a device. Each takes one of torch's 32 streams of high priority.
PATIENCE = 0.05  # the seconds that a capture waits for threads that sample: two steps without a graph
# There a capture marks the default generator, and a draw in any other thread raises. After a failure the mark stays.
MARKS_GENERATOR = torch.__version__ < "2.14"

_lock = threading.Lock()  # torch allows one capture at a time
_drawing: dict[int, tuple[int, int]] = {}  # the thread and the frame of each `Sampler` that is not resting
_abandoned: list[Any] = []  # after a failed capture, torch 2.11's host allocator still points to the graph


class _Lane:
    """The stream and the memory pool of one graph at a time.

    cuBLAS keeps a workspace for each stream, and torch 2.14 frees it with any graph of that stream. Since this one only
    captures, its workspace comes from the pool, where nothing else can reuse or release it. In torch 2.11 it stays in
    the lane's first pool, and holds that memory until cuBLAS's workspaces are cleared.
    """

    def __init__(self, device: torch.device) -> None:
        # torch hands out the same few streams to all, and another thread's work on this one would be captured.
        self.capturing = self.replaying = cuda.Stream(device, priority=-1)
        # The last graph keeps the pool for the next, or each call would reserve a new one. It goes with its model.
        self.last: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.batch = 0  # of the pool's first graph


@functools.cache
def _idle(device: torch.device) -> list[_Lane]:
    return [_Lane(device) for _ in range(LANES)]


class Graph:
    """The first call runs a function of no arguments, so that its kernels compile. The second captures it.

    If other threads are in the way, the fourth call tries again, then the eighth, and so on. All from there on replay.
    The caller passes the same function each time, and keeps alive all that it reads and writes.
    """

    def __init__(self, device: torch.device, owner: object, batch: int) -> None:
        self._device, self._owner, self._batch = device, weakref.ref(owner), batch
        self._graph: Any = None
        self._calls = 0

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if self._graph is None:
            self._calls += 1
            if self._calls > 1 and self._calls.bit_count() == 1:
                with _lock, cuda.device(self._device):  # `cuda.stream` alone would start a context on the current GPU
                    if (idle := _idle(self._device)) and _samplers_rest():
                        weakref.finalize(self, idle.append, lane := idle.pop())
                        self._capture(function, lane)
        if self._graph is None:
            return function()
        self._graph.replay()
        return self._result.clone()

    def _capture(self, function: Callable[[], Tensor], lane: _Lane) -> None:
        current = cuda.current_stream()
        current.wait_stream(lane.replaying)  # for the last graph to be done with the pool
        lane.replaying, last = current, next(iter(lane.last.values()), None)
        if last is not None and self._batch <= lane.batch:
            pool = last.pool()
        else:
            pool, lane.batch = cuda.graph_pool_handle(), self._batch
            if last is not None:  # its pool's blocks are too small, and it would keep them for good
                last.reset()
        graph = cuda.CUDAGraph()
        try:
            with _undisturbed(), cuda.stream(lane.capturing):
                try:
                    with _spare_generator(self._device) if MARKS_GENERATOR else nullcontext():
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._result = function()
                finally:
                    if cuda.is_current_stream_capturing():
                        graph.capture_end()
        except BaseException:
            lane.last.clear()
            _abandon(graph, pool, self._device)
            raise
        self._graph, lane.last = graph, weakref.WeakKeyDictionary({self._owner(): graph})


class Sampler:
    """Says that this thread may draw random numbers while `frame` runs. A capture begins only while it rests."""

    def __init__(self, frame: FrameType) -> None:
        self._place = threading.get_ident(), id(frame)
        self.resume()

    def resume(self) -> None:
        with _lock:
            _drawing[id(self)] = self._place

    def rest(self) -> None:
        _drawing.pop(id(self), None)

    __del__ = rest


def _samplers_rest() -> bool:
    """Waits for those of other threads. A traceback keeps the sampler of a call that raised, so the stacks decide."""
    end = time.monotonic() + PATIENCE
    while places := set(_drawing.values()):
        tops = {thread: top for thread, top in sys._current_frames().items() if thread != threading.get_ident()}
        if places.isdisjoint((thread, id(x)) for thread, top in tops.items() for x, _ in traceback.walk_stack(top)):
            break
        if time.monotonic() > end:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture that begins in this block marks a copy."""
    generator = cuda.default_generators[device.index or 0]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A graph that is collected during a capture would end it, and a graph must not point into autocast's cache."""
    collects, caches = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        if collects:
            gc.enable()


def _abandon(graph: Any, pool: Any, device: torch.device) -> None:
    _abandoned.append(graph)
    graph.reset()
    # torch 2.11 raises before it tells the allocator that the capture is over. Where it has told it, this raises.
    # The pool then stays, since the stream's cuBLAS workspace may be in it and later graphs would point there.
    with suppress(RuntimeError):
        cuda.memory._cuda_endAllocateToPool(device.index, pool)
