"""The `check` command: holds the kernels to the oracle on this GPU, times them, and prints a report."""

import argparse
import sys
from collections.abc import Mapping

from ...backends import device, registry, switches
from ..arguments import seconds
from ..backend_log import Use
from ..machine import NOT_TIMED, default_device, facts, simulated
from ..workers import Failure, Workers, worker_count
from . import parts, timings
from .parts import Task
from .report import Outcome, Times, anything_wrong, described, report
from .size import Size

TIMINGS = "timings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*parts.PARTS, TIMINGS]
    parser.add_argument("--quick", action="store_true", help="small sizes, each kernel in one variant, and no timings")
    parser.add_argument(
        "--only", action="extend", nargs="+", choices=names, metavar="PART", help=f"some of: {', '.join(names)}"
    )
    parser.add_argument("--timeout", type=seconds, default=120, metavar="SECONDS", help="for one part (120)")


def run(args: argparse.Namespace) -> int:
    try:
        machine, disabled = facts(), switches.disabled()
    except ValueError as error:
        sys.exit(f"granite-swa check: {error}")
    size = Size.of(default_device(), args.quick)
    chosen = args.only or (list(parts.QUICK) if size.quick else [*parts.PARTS, TIMINGS])
    outcomes = {name: Outcome() for name in chosen if name != TIMINGS}
    if not outcomes and (why_not := _why_untimed(size, disabled, outcomes)):
        sys.exit(f"granite-swa check: there is nothing to do. The kernels are {why_not}")
    scope, count = _scope(size, bool(args.only)), worker_count(size.gpu_bytes)
    _progress(f"{scope}\nChecking {len(outcomes)} parts on {machine['device']}, {count} at a time")

    with Workers(count, args.timeout, preload=[__name__, "triton"], reuse=False) as workers:
        _run_parts(outcomes, size, disabled, workers)
        crowded = {name: outcome for name, outcome in outcomes.items() if outcome.out_of_memory and count > 1}
        _run_parts(crowded, size, disabled, workers, alone=True)
        _find_ways_round(outcomes, size, disabled, workers)
        why_not = _why_untimed(size, disabled, outcomes) if TIMINGS in chosen else "not timed"
        times = f"The kernels were {why_not}." if why_not else _time(workers)
    _progress("")
    print(report(machine, scope, outcomes, times, disabled))
    return int(anything_wrong(outcomes, times))


def _scope(size: Size, partial: bool) -> str:
    if size.where != "cuda":
        return (
            "torch sees no GPU here, so NO KERNEL is checked or timed. "
            "The parts run the PyTorch fallback (the `eager` backend) on the CPU, at small sizes."
        )
    which = "Some" if partial else "The quick" if size.quick else "All"
    scope = f"{which} parts, at {'small' if size.quick else 'full'} size"
    scope += ", on a simulated device and not on a GPU." if simulated() else "."
    if reason := registry.unavailable("triton"):
        scope += f" NO KERNEL runs on this GPU: {described(reason)}."
    return scope


def _run_parts(
    outcomes: Mapping[str, Outcome], size: Size, disabled: frozenset[str], workers: Workers, alone: bool = False
) -> None:
    def listen(task: Task, use: Use) -> None:
        outcomes[task.part].uses.add(use)

    tasks = [Task(name, size, disabled) for name in outcomes]
    for done, (task, result) in enumerate(workers.run(parts.run_part, tasks, alone=alone, listener=listen), 1):
        outcomes[task.part].result = result
        _progress(f"[{done:>2}/{len(tasks)}] {task.part:<21}{described(result)}")


def _find_ways_round(outcomes: Mapping[str, Outcome], size: Size, disabled: frozenset[str], workers: Workers) -> None:
    """Runs each failed part again with one suspect after another switched off, until it passes."""
    untried = {name: _suspects(outcome) for name, outcome in outcomes.items() if outcome.failed}
    while trying := {name: suspects.pop(0) for name, suspects in untried.items() if suspects}:
        tasks = [Task(name, size, disabled | words) for name, words in trying.items()]
        for task, result in workers.run(parts.run_part, tasks):
            _progress(f"{task.part} without {','.join(sorted(trying[task.part]))}: {described(result)}")
            if not isinstance(result, Failure):
                outcomes[task.part].way_round = trying[task.part]
                del untried[task.part]


def _suspects(outcome: Outcome) -> list[frozenset[str]]:
    """What the failed part used, the cheapest to do without first. Last comes all of it, which leaves the fallback."""
    if outcome.out_of_memory or not (backends := [name for name in outcome.backends if name != "eager"]):
        return []
    early = any(use.which == "kvcache" for use in outcome.uses) and device.dependent_launch()
    words = [*[switches.DEPENDENT_LAUNCH] * early, *(x for x in backends if x != "triton"), switches.DIRECT_LAUNCH]
    singly = [frozenset({word}) for word in words if word not in switches.disabled()]
    return [*singly, frozenset({*backends, "triton"})]


def _why_untimed(size: Size, disabled: frozenset[str], outcomes: Mapping[str, Outcome]) -> str | None:
    if size.where != "cuda" or registry.unavailable("triton") or "triton" in disabled:
        return "not timed, since they do not run here"
    if any(outcome.failed for outcome in outcomes.values()):
        return "not timed, since a part failed"
    return NOT_TIMED if simulated() else None


def _time(workers: Workers) -> Times:
    """Compiles side by side, and then times one kernel at a time."""
    _progress("Compiling the kernels that are timed")
    times: Times = {work: {} for work in timings.WORKS}
    tasks = [timings.Timed(work, kernel) for work in times for kernel in work.kernels]
    list(workers.run(timings.warm, tasks))  # what fails here fails again below, and is reported
    _progress("Timing")
    for task, result in workers.run(timings.microseconds, tasks, alone=True):
        times[task.work][task.kernel] = result
        if isinstance(result, Failure):
            _progress(f"{task.work}: {task.kernel} did not run: {described(result.reason)}")
    return times


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
