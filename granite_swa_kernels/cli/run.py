"""The `run` command: becomes the Python that runs the program, with `startup/sitecustomize.py` on its path.

Processes that the program starts inherit that path. Servers and launchers load their models in those.
"""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

STARTUP = Path(__file__).absolute().with_name("startup")


def run(program: str, is_module: bool, arguments: Sequence[str]) -> NoReturn:
    if is_module:
        command = [sys.executable, "-m", program]
    elif _starts_itself(program):
        command = [os.path.abspath(program)]
    elif os.path.exists(os.path.join(program, "__main__.py") if os.path.isdir(program) else program):
        command = [sys.executable, "--", program]
    elif installed := shutil.which(program):
        command = [installed]
    else:
        sys.exit(f"granite-swa run: {program!r} is neither a file nor a command on the PATH")
    path = os.pathsep.join(filter(None, (str(STARTUP), os.environ.get("PYTHONPATH"))))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    try:
        os.execve(command[0], [*command, *arguments], os.environ | {"PYTHONPATH": path})
    except OSError as error:
        sys.exit(f"granite-swa run: cannot start {program!r}, or the interpreter on its first line: {error.strerror}")


def _starts_itself(program: str) -> bool:
    if program.endswith(".py") or not (os.path.isfile(program) and os.access(program, os.R_OK | os.X_OK)):
        return False
    with open(program, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
