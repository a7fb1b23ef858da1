"""Waits for the program of `granite-swa run`, says if it enabled nothing, and ends as the program did.

Only a parent can say that, since the program may be a script that never starts a Python with our startup file.
This runs as a script, so it imports only the standard library.
"""

import ctypes
import json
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
_AWAITED = (*_FORWARDED, signal.SIGCHLD)
_PR_SET_PDEATHSIG = 1
_NOTHING = (
    "nothing was enabled. If no line above says why, the program built no supported model, or a script of it "
    "replaced PYTHONPATH. In such a script, put `granite-swa run` before the command that loads the model."
)


def say(text: str) -> None:
    with suppress(OSError, AttributeError):  # stderr may be closed, or nobody may read it any more
        sys.stderr.write(f"granite-swa run: {text}\n")  # one write, so that the lines of several ranks do not mix


def mark_enabled() -> None:
    """Called in the program's processes."""
    for marker in _markers():
        with suppress(OSError):  # this process may be on another machine, or have outlived the run
            Path(marker).touch()


def _markers() -> list[str]:
    return list(json.loads(os.environ.get(_MARKERS, "[]")))


def main(command: list[str]) -> int:
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored one would never arrive
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.platform == "linux":  # SIGKILL cannot be forwarded
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    with tempfile.TemporaryDirectory(prefix="granite-swa-run-") as folder:
        marker = Path(folder, "enabled")
        os.environ[_MARKERS] = json.dumps([str(marker), *_markers()])
        try:
            program = subprocess.Popen(command, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            say(f"cannot start {command[0]!r}, or the interpreter on its first line: {error.strerror}")
            return 1
        while (status := program.poll()) is None:
            number, typed = _next_signal()
            # A terminal signals a whole process group. A program such as `timeout` leaves ours.
            if number in _FORWARDED and not (typed and os.getpgid(program.pid) == os.getpgrp()):
                program.send_signal(number)
        if not marker.exists():
            say(_NOTHING)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of ours would replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status  # a container's first process survives its own signal


def _next_signal() -> tuple[int, bool]:
    """Waits for a signal. Returns its number, and whether it came from the keyboard and not from `kill`."""
    if sys.platform != "linux":  # the sender is unknown
        number = signal.sigwait(_AWAITED)
        return number, number in _KEYBOARD
    sent = signal.sigwaitinfo(_AWAITED)
    return sent.si_signo, sent.si_signo in _KEYBOARD and sent.si_code > 0  # the kernel's codes are positive


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # `sys.exit` changes the status if stderr cannot be flushed
