"""The `run` command: starts a program with `startup/sitecustomize.py` on its path, under `supervisor.py`.

Processes that the program starts inherit that path. Servers and launchers load their models in those.
"""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from . import supervisor

STARTUP = Path(__file__).absolute().with_name("startup")
KEEP_ATTENTION = "GRANITE_SWA_RUN_KEEP_ATTENTION"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-attention", action="store_true", help="leave a model as it is if the program names its attention"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as for `python -m`")
    parser.add_argument(
        "program", nargs=argparse.PARSER, metavar="PROGRAM", help="a Python script or a command, then its arguments"
    )


def run(args: argparse.Namespace) -> NoReturn:
    # Some versions of argparse keep the `--`.
    program, *arguments = args.program[1:] if args.program[0] == "--" else args.program
    if args.is_module:
        command = [sys.executable, "-m", program]
    elif _starts_itself(program):
        command = [os.path.abspath(program)]
    elif program.endswith(".sh") and os.path.isfile(program):
        sys.exit(f"granite-swa run: name this script's shell, as in: granite-swa run bash {shlex.quote(program)}")
    elif os.path.exists(os.path.join(program, "__main__.py") if os.path.isdir(program) else program):
        command = [sys.executable, "--", program]
    elif installed := shutil.which(program):
        command = [installed]
    else:
        sys.exit(f"granite-swa run: {program!r} is neither a file nor a command on the PATH")
    path = os.pathsep.join(filter(None, (str(STARTUP), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, KEEP_ATTENTION: "1" if args.keep_attention else ""}
    # This process has imported torch, which need not stay in memory beside each rank.
    os.execve(sys.executable, [sys.executable, "-I", "-S", supervisor.__file__, *command, *arguments], environment)


def _starts_itself(program: str) -> bool:
    if program.endswith(".py") or not (os.path.isfile(program) and os.access(program, os.R_OK | os.X_OK)):
        return False
    with open(program, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
