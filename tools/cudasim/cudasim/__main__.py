"""Runs a command, and the Python processes that it starts, with a simulated CUDA device."""

import argparse
import dataclasses
import os
from pathlib import Path

import ptxsim
from ptxsim.targets import KIB, TARGETS

from .build import library

PACKAGE = Path(__file__).parent


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cudasim", description=__doc__)
    parser.add_argument("--arch", default="sm_90", choices=TARGETS)
    parser.add_argument("--devices", type=int, default=1, choices=range(1, 9))
    parser.add_argument("--sms", type=positive, default=4, help="few keep persistent kernels quick")
    parser.add_argument("--megabytes", type=positive, default=8192, help="of memory on each device")
    parser.add_argument("--driver", type=int, default=13000, help="the version that the driver reports")
    parser.add_argument("--dry", action="store_true", help="compute nothing, so that the host's time can be taken")
    parser.add_argument("command", nargs=argparse.PARSER)
    options = parser.parse_args()
    command = options.command[1:] if options.command[0] == "--" else options.command
    try:
        driver = library()
    except ptxsim.SimError as error:
        parser.exit(2, f"{error}\n")
    # A benchmark overwrites all of L2 before each run, so that is kept small.
    target = dataclasses.replace(TARGETS[options.arch], sm_count=options.sms, l2_bytes=KIB * KIB)
    env = os.environ
    path = [PACKAGE / "startup", PACKAGE.parent, Path(ptxsim.__file__).parents[1], env.get("PYTHONPATH")]
    env.update(
        LD_PRELOAD=str(driver),
        TRITON_LIBCUDA_PATH=str(driver.parent),
        PYTHONPATH=os.pathsep.join(map(str, filter(None, path))),
        TORCHINDUCTOR_COMPILE_THREADS="1",
        CUDASIM_ARCH=options.arch,
        CUDASIM_SMS=str(options.sms),
        CUDASIM_ATTRIBUTES=",".join(f"{key}:{value}" for key, value in target.attributes.items()),
        CUDASIM_DEVICES=str(options.devices),
        CUDASIM_MEGABYTES=str(options.megabytes),
        CUDASIM_DRIVER=str(options.driver),
    )
    env.pop("CUDASIM_DRY", None)
    if options.dry:
        env["CUDASIM_DRY"] = "1"
    env.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))  # where a kernel's PTX is found
    env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(driver.parent / f"inductor-{options.arch}"))
    try:
        os.execvp(command[0], command)
    except OSError as error:
        parser.exit(2, f"cannot start {command[0]}: {error.strerror}\n")


main()
