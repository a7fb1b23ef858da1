"""The command line: `python -m granite_swa_kernels check | demo | info | run | tune`."""

import argparse
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from . import info, run
from .arguments import two_or_more
from .check import command as check
from .tune import command as tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="granite-swa", description="Fused attention with sinks for GraniteSWA.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    checker = commands.add_parser("check", help="test and time the kernels on this GPU, and print a report")
    check.add_arguments(checker)
    checker.set_defaults(run=check.run)

    demo = commands.add_parser("demo", help="compare a training step and generation with transformers' eager attention")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help="a checkpoint (default: a small random model)")
    source = demo.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="the text to train on and continue; needs --model")
    source.add_argument(
        "--tokens",
        type=two_or_more,
        metavar="N",
        help="the length of a random prompt (default without --model: 1024 on a CPU, 4096 on a GPU)",
    )
    demo.add_argument("--new-tokens", type=two_or_more, default=16, metavar="N", help="tokens to generate (16)")
    demo.set_defaults(run=_demo)

    commands.add_parser("info", help="print the versions, the device and the usable backends").set_defaults(
        run=lambda args: info.run()
    )

    runner = commands.add_parser("run", help="run a program unchanged, and enable each supported model that it loads")
    run.add_arguments(runner)
    runner.set_defaults(run=run.run)

    tuner = commands.add_parser("tune", help="time the kernels on this GPU and save the best settings")
    tune.add_arguments(tuner)
    tuner.set_defaults(run=tune.run)

    args = parser.parse_args(argv)
    if args.command == "demo" and args.prompt is not None and args.model is None:
        demo.error("--prompt needs --model: the random model has no tokenizer")
    try:
        status: int = args.run(args)
    except KeyboardInterrupt:
        print(f"granite-swa {args.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return status


def _demo(args: argparse.Namespace) -> int:
    try:
        from . import demo
    except ImportError as error:
        sys.exit(f"granite-swa demo: {error}")
    return demo.run(args.model, args.prompt, args.tokens, args.new_tokens)
