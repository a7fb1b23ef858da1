"""Worker processes that may crash, hang or break their CUDA context without ending the run.

`multiprocessing.Pool` and `ProcessPoolExecutor` cannot stop one task, and lose the rest when a worker dies.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

Task = TypeVar("Task")


class Failure(NamedTuple):
    reason: str


def _serve(connection: Connection) -> None:
    while True:
        function, task = connection.recv()
        try:
            connection.send(function(task))
        except Exception as error:
            lines = str(error).strip().splitlines() or [""]
            connection.send(Failure(f"{type(error).__name__}: {lines[0][:200]}"))


class Workers:
    def __init__(self, count: int, timeout: float, preload: Sequence[str] = ()) -> None:
        self._count, self._timeout = count, timeout
        self._context = multiprocessing.get_context("forkserver")  # a fresh worker then costs no imports
        self._context.set_forkserver_preload(list(preload))
        self._processes: dict[Any, BaseProcess] = {}

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        for connection in list(self._processes):
            self._stop(connection)

    def run(
        self, function: Callable[[Task], Any], tasks: Sequence[Task], deadline: float, *, alone: bool = False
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
                del busy[connection]
                if isinstance(result, Failure):
                    self._stop(connection)
                yield task, result
        for connection in busy:
            self._stop(connection)

    def _start(self) -> Any:
        ours, theirs = self._context.Pipe()
        self._processes[ours] = process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        return ours

    def _stop(self, connection: Any) -> None:
        process = self._processes.pop(connection)
        process.kill()
        process.join(self._timeout)
        connection.close()
