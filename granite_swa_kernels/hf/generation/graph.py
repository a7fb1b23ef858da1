"""Captures a function as a CUDA graph, beside other threads, and undoes a capture that fails.

`torch.cuda.graph` would wait for the whole device and empty the allocator's cache on each call of `generate`.
"""

import ctypes
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, cuda
from tqdm import TMonitor  # type: ignore[import-untyped]

MOST_GRAPHS = 16  # that may live at once on a device. Each takes one of torch's 32 streams of high priority.
# There a capture marks the default generator, so a draw in another thread raises: only a lone thread may capture.
# And a stream's cuBLAS workspace stays in the pool where it was first made: no such pool may ever be released.
EARLY_TORCH = torch.__version__ < "2.14"

_lock = threading.Lock()  # torch allows one capture at a time
_abandoned: list[Any] = []  # after a failed capture, torch 2.11's host allocator still points to the graph


class _StreamAndPool:
    """For one graph at a time. The stream only captures, so its cuBLAS workspace comes from the pool."""

    def __init__(self, device: torch.device) -> None:
        self.capturing: Any = None
        self.replaying = cuda.current_stream(device)
        # The last graph keeps the pool for the next, or each call would reserve a new one. It goes with its owner.
        self.last: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.batch = 0  # of the pool's first graph


@functools.cache
def _idle(device: torch.device) -> list[_StreamAndPool]:
    return [_StreamAndPool(device) for _ in range(MOST_GRAPHS)]


class Graph:
    """The first call runs a function of no arguments, so that its kernels compile. The next that can captures it.

    The rest replay. The caller passes the same function each time, and keeps alive all that it reads and writes.
    """

    def __init__(self, device: torch.device, owner: object, batch: int) -> None:
        self._device, self._owner, self._batch = device, owner, batch
        self._graph: Any = None
        self._taken: _StreamAndPool | None = None
        self._warm = self.captured = False
        self.obstacle: str | None = None  # why the last call did not capture

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if self._warm and not self.captured:
            with _lock, cuda.device(self._device):  # `cuda.stream` alone would start a context on the current GPU
                self.obstacle = _obstacle(self._device)
                if self.obstacle is None:
                    self._taken = _idle(self._device).pop()
                    self._capture(function, self._taken)
        if not self.captured:
            self._warm = True
            return function()
        self._graph.replay()
        return self._result.clone()

    def release(self) -> None:
        vars(self).pop("_result", None)  # which lies in the pool
        if self._taken is not None:
            _idle(self._device).append(self._taken)

    def _capture(self, function: Callable[[], Tensor], own: _StreamAndPool) -> None:
        current, last = cuda.current_stream(), next(iter(own.last.values()), None)
        current.wait_stream(own.replaying)  # for the last graph to be done with the pool
        own.capturing, own.replaying = own.capturing or _new_stream(), current
        if last is not None and (EARLY_TORCH or self._batch <= own.batch):
            pool = last.pool()
        else:
            pool, own.batch = cuda.graph_pool_handle(), self._batch
            if last is not None:  # its pool's blocks are too small, and it would keep them for good
                last.reset()
        graph = cuda.CUDAGraph()
        try:
            with _undisturbed(), cuda.stream(own.capturing):
                try:
                    with _spare_generator(self._device) if EARLY_TORCH else nullcontext():
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._result = function()
                finally:
                    if cuda.is_current_stream_capturing():
                        graph.capture_end()
        except BaseException:
            own.last.clear()
            _abandon(graph, pool, self._device)
            raise
        own.last = weakref.WeakKeyDictionary({own if EARLY_TORCH else self._owner: graph})
        self._graph, self.captured = graph, True


def _obstacle(device: torch.device) -> str | None:
    if EARLY_TORCH and sum(not isinstance(x, TMonitor) for x in threading.enumerate()) > 1:  # tqdm's never draws
        return "the process has other threads, and before torch 2.14 a capture could make their random draws fail"
    return None if _idle(device) else f"{MOST_GRAPHS} other calls are replaying on this GPU"


def _new_stream() -> Any:
    """torch hands out the same few streams to all, and others' work on this one would be captured."""
    if not EARLY_TORCH:
        return cuda.Stream(priority=-1)
    handle = ctypes.c_void_p()  # one of torch's may already have a workspace, which anyone can free
    cuda.check_error(cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return cuda.ExternalStream(handle.value)


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture that begins in this block marks a copy, since after a failure the mark stays."""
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
    if not EARLY_TORCH:
        graph.reset()
    # torch 2.11 raises before it tells the allocator that the capture is over. Where it has told it, this raises.
    with suppress(RuntimeError):
        cuda.memory._cuda_endAllocateToPool(device.index, pool)
