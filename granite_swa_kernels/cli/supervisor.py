"""Waits for the program of `granite-swa run`, says if it enabled nothing, and ends as the program did.

Only a parent can say that, since the program may be a script that never starts a Python with our startup file.
This runs as a script, so it imports only the standard library.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_MARKERS = "GRANITE_SWA_RUN_MARKERS"  # a file for each `run` around a process, made once a model is enabled
_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_PR_SET_PDEATHSIG = 1
_NOTHING = (
    "nothing was enabled. If no line above says why, the program built no supported model, or a script of it "
    "replaced PYTHONPATH. In such a script, put `granite-swa run` before the command that loads the model."
)


def say(text: str) -> None:
    sys.stderr.write(f"granite-swa run: {text}\n")  # one write, so that the lines of several ranks do not mix


def mark_enabled() -> None:
    """Called in the program's processes."""
    for marker in filter(None, os.environ.get(_MARKERS, "").split(os.pathsep)):
        with suppress(OSError):  # this process may be on another machine, or have outlived the run
            Path(marker).touch()


def main(command: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="granite-swa-run-") as folder:
        marker = Path(folder, "enabled")
        os.environ[_MARKERS] = os.pathsep.join([str(marker), os.environ.get(_MARKERS, "")])
        try:
            program = subprocess.Popen(command, close_fds=False, preexec_fn=_die_with_parent)
        except OSError as error:
            say(f"cannot start {command[0]!r}, or the interpreter on its first line: {error.strerror}")
            return 1

        def forward(number: int, frame: object) -> None:
            if number not in _KEYBOARD or not _in_foreground():  # the terminal has sent it to both of us
                program.send_signal(number)

        for number in _FORWARDED:
            signal.signal(number, forward)
        status = program.wait()
        if not marker.exists():
            say(_NOTHING)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of ours would replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status  # a container's first process survives its own signal


def _die_with_parent() -> None:
    """SIGKILL cannot be forwarded."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
