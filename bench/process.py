"""A child process that runs functions, so that a crash or a hang costs only the call that caused it.

This module does not import torch: the child must set its environment first.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

LOST = ("crashed", "timed out")


class Process:
    """The child is started when needed, and replaced after a reply whose status is in LOST."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._child: tuple[BaseProcess, Connection] | None = None

    @property
    def running(self) -> bool:
        return self._child is not None

    def call(self, timeout: float, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """The function's result, or a status and a note that say why there is none."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs, self.environment))
            started.start()
            theirs.close()
            self._child = started, ours
        child, connection = self._child
        reply = {"status": "timed out", "note": f"no answer in {timeout:.0f} s"}
        try:
            connection.send((function, arguments))
            if connection.poll(timeout):
                reply = connection.recv()
        except (EOFError, ConnectionError):
            child.join(5)
            reply = {"status": "crashed", "note": f"the process ended with exit code {child.exitcode}"}
        if reply.get("status") in LOST:
            self.stop()
        return reply

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child[0].kill()
            child[0].join()


def _serve(connection: Connection, environment: Mapping[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its children.
    os.environ.update(environment)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(function(*arguments))
