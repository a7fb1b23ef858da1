"""Captures a function as a CUDA graph, beside other threads, and undoes a capture that fails.

`torch.cuda.graph` would wait for the whole device and empty the allocator's cache on each call of `generate`.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, cuda

LANES = 15  # graphs that may live at once on a device. Each takes two of torch's 32 streams of high priority.
PATIENCE, ATTEMPTS = 0.02, 3  # how many seconds, and how often, a capture waits for a thread that samples
# There a capture marks the default generator, and a draw in any other thread raises. After a failure the mark stays.
MARKS_GENERATOR = torch.__version__ < "2.14"

_lock = threading.Lock()  # torch allows one capture at a time
_samplers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_abandoned: list[Any] = []  # after a failed capture, torch 2.11's host allocator still points to the graph


class _Lane:
    """The streams and the memory pool of one graph at a time.

    cuBLAS keeps a workspace for each stream, and torch frees it with any graph of that stream. Since the warm-up has
    another stream, the capture takes its workspace from the pool, where nothing else can reuse or release it.
    """

    def __init__(self, device: torch.device) -> None:
        # torch hands out the same few streams to all, and another thread's work on this one would be captured.
        self.warm, self.capturing = (cuda.Stream(device, priority=-1) for _ in range(2))
        self.replaying = self.warm
        # The last graph keeps the pool for the next, or each call would reserve a new one. It goes with its model.
        self.last: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@functools.cache
def _idle(device: torch.device) -> list[_Lane]:
    return [_Lane(device) for _ in range(LANES)]


class Graph:
    """The first call runs a function of no arguments, the second captures it, and all from there on replay it.

    The caller passes the same function each time, and keeps alive all that it reads and writes.
    """

    def __init__(self, device: torch.device, owner: object) -> None:
        self._device, self._owner = device, weakref.ref(owner)
        self._lane: _Lane | None = None
        self._graph: Any = None
        self._attempts = ATTEMPTS

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if self._graph is None:
            if self._lane is None:
                return self._warm_up(function)
            self._attempts -= 1
            if self._attempts < 0 or not self._capture(function, self._lane):
                return function()
        self._graph.replay()
        return self._result.clone()

    def _warm_up(self, function: Callable[[], Tensor]) -> Tensor:
        """Every kernel compiles and every plan is made now."""
        with _lock:
            idle = _idle(self._device)
            lane = self._lane = idle.pop() if idle else None
        if lane is None:
            return function()
        weakref.finalize(self, idle.append, lane)
        lane.replaying.synchronize()  # the last graph is done with the pool
        current = lane.replaying = cuda.current_stream(self._device)
        lane.warm.wait_stream(current)
        try:
            with cuda.stream(lane.warm):
                return function()
        finally:
            current.wait_stream(lane.warm)

    def _capture(self, function: Callable[[], Tensor], lane: _Lane) -> bool:
        with _lock, ExitStack() as beginning:
            if MARKS_GENERATOR:
                if not all(beginning.enter_context(_held(sampler)) for sampler in list(_samplers)):
                    return False
                beginning.enter_context(_spare_generator(self._device))
            last, graph = next(iter(lane.last.values()), None), cuda.CUDAGraph()
            pool = cuda.graph_pool_handle() if last is None else last.pool()
            try:
                with _undisturbed(), cuda.stream(lane.capturing):
                    try:
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                        beginning.close()
                        self._result = function()
                    finally:
                        if cuda.is_current_stream_capturing():
                            graph.capture_end()
            except BaseException:
                lane.last.clear()
                _abandon(graph, pool, self._device)
                raise
            self._graph, lane.last = graph, weakref.WeakKeyDictionary({self._owner(): graph})
            return True


def sampler() -> Any:
    """A held lock, for a thread that draws random numbers. A capture begins only while the thread lets go of it."""
    lock = threading.RLock()
    lock.acquire()
    with _lock:
        _samplers.add(lock)
    return lock


@contextmanager
def _held(lock: Any) -> Iterator[bool]:
    held = lock.acquire(timeout=PATIENCE)
    try:
        yield held
    finally:
        if held:
            lock.release()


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
    with suppress(RuntimeError):
        cuda.memory._cuda_endAllocateToPool(device.index, pool)
        cuda.memory._cuda_releasePool(device.index, pool)
