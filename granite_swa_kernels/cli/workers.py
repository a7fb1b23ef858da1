"""Worker processes that may crash, hang or break their CUDA context without ending the run.

`multiprocessing.Pool` and `ProcessPoolExecutor` cannot stop one task, and lose the rest when a worker dies.
"""

import fcntl
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import torch

Task = TypeVar("Task")
_parent: Connection  # in a worker


class Failure(NamedTuple):
    reason: str


class _Note(NamedTuple):
    content: Any


def note(content: Any) -> None:
    """From a worker: tells the listener of `Workers.run` something that must not be lost if the task never ends."""
    _parent.send(_Note(content))


def worker_count(gpu_bytes: int) -> int:
    """One for each core, as far as the GPU has `gpu_bytes` free for each."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(1, min(cores, 16, torch.cuda.mem_get_info()[0] // gpu_bytes if torch.cuda.is_available() else cores))


def _serve(connection: Connection) -> None:
    global _parent
    _parent = connection
    _end_with_the_command()
    os.dup2(2, 1)  # what compilers print stays out of the command's own output
    while True:
        try:
            function, task = connection.recv()
        except EOFError:  # the command ended while this process was starting
            return
        try:
            connection.send(function(task))
        except Exception as error:
            lines = str(error).strip().splitlines() or [""]
            connection.send(Failure(f"{type(error).__name__}: {lines[0][:400]}"))


def _end_with_the_command() -> None:
    """Even a hung worker must free the GPU if the command is killed. Its pipe then closes, and SIGIO ends the worker.

    A thread that waits for the command would keep `generate` from capturing a graph before torch 2.14.
    """
    command = multiprocessing.parent_process()
    assert command is not None
    fcntl.fcntl(command.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(command.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _start_server() -> None:
    """Starts the process that forks the workers. It imports what the command would, and leaves Ctrl-C to that."""
    if path := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    here, handler = os.getcwd(), signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        if os.path.isdir(sys.path[0]):  # it imports first from its working folder, and ours may hold another version
            os.chdir(sys.path[0])
        forkserver.ensure_running()
    finally:
        os.chdir(here)
        signal.signal(signal.SIGINT, handler)


class Workers:
    """A process serves tasks until one fails, or with `reuse=False` only one. `preload` must not start CUDA."""

    def __init__(self, count: int, timeout: float, preload: Sequence[str] = (), reuse: bool = True) -> None:
        self._count, self._timeout, self._reuse = count, timeout, reuse
        self._context = multiprocessing.get_context("forkserver")  # a fresh worker then costs no imports
        self._context.set_forkserver_preload(list(preload))
        self._processes: dict[Any, BaseProcess] = {}

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        for connection in list(self._processes):
            self._stop(connection)

    def run(
        self,
        function: Callable[[Task], Any],
        tasks: Sequence[Task],
        deadline: float = math.inf,
        *,
        alone: bool = False,
        listener: Callable[[Task, Any], None] = lambda task, content: None,
    ) -> Iterator[tuple[Task, Any]]:
        """Each task with its result or `Failure`, until `deadline`. With `alone`, there is only one worker."""
        count = 1 if alone else self._count
        for connection in list(self._processes)[count:]:
            self._stop(connection)
        waiting = list(tasks)
        busy: dict[Any, tuple[Task, float]] = {}
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < count:
                connection = next((c for c in self._processes if c not in busy), None) or self._start()
                connection.send((function, waiting[0]))
                busy[connection] = waiting.pop(0), time.monotonic() + self._timeout
            ready = wait(list(busy), min(deadline, *(limit for _, limit in busy.values())) - time.monotonic())
            for connection, (task, limit) in list(busy.items()):
                if connection in ready:
                    try:
                        result = connection.recv()
                    except (EOFError, OSError):
                        result = Failure("its process crashed")
                elif time.monotonic() >= limit:
                    result = Failure(f"no result within {self._timeout:g} s")
                else:
                    continue
                if isinstance(result, _Note):
                    listener(task, result.content)
                    continue
                del busy[connection]
                if isinstance(result, Failure) or not self._reuse:
                    self._stop(connection)
                yield task, result
        for connection in busy:
            self._stop(connection)

    def _start(self) -> Any:
        _start_server()
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        self._processes[ours] = process
        theirs.close()
        return ours

    def _stop(self, connection: Any) -> None:
        process = self._processes.pop(connection)
        process.kill()
        process.join(self._timeout)
        connection.close()
