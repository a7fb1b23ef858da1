"""Chooses among the candidates: each kernel's options with the others held still, then the backend for each pass."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ...backends.declaration import Pass
from ...backends.registry import choices, owner
from ...backends.tables.files import Entry, Table
from ..workers import Failure, Workers
from .trial import Trial, measure, warm

PASSES: tuple[Pass, ...] = ("forward", "backward", "kvcache")
COMPILE_SHARE = 0.7  # of the budget


def find_winners(
    names: Sequence[str], current: Table, capability: int, workers: Workers, deadline: float
) -> Iterator[tuple[str, Entry]]:
    """Each class with its winners, as soon as it is decided. A class that the time does not reach is left out."""
    trials = [trial for name in names for trial in _trials(name, current[name], capability)]
    now = time.monotonic()
    compiled = list(workers.run(warm, trials, now + COMPILE_SHARE * (deadline - now)))
    print(f"Compiled {len(compiled)} of {len(trials)} candidates in {time.monotonic() - now:.0f} s", flush=True)
    for name in names:
        results = [(trial, result) for trial, result in compiled if trial.name == name]
        if len(results) < sum(trial.name == name for trial in trials):
            continue
        print(name)
        for trial, result in results:
            if isinstance(result, Failure):
                _report(trial, result)
        ready = [trial for trial in trials if (trial, None) in results]
        timed = _time(ready, workers, deadline)
        winners = {trial.varied: trial.entry[trial.varied] for trial in timed if trial.varied}
        offered = choices(name, capability)
        passes = [which for which in PASSES if which in offered]
        finals = [Trial(name, x, which, current[name] | winners) for which in passes for x in offered[which]]
        list(workers.run(warm, finals, deadline))  # in parallel; what fails here fails again below, and is reported
        timed = _time(finals, workers, deadline)
        if time.monotonic() >= deadline:
            return
        # Keep only what passed its check in the combination that is saved.
        passed = {(trial.backend, trial.which) for trial in timed}
        winners = {key: value for key, value in winners.items() if owner(key) in passed}
        if passed:
            yield name, winners | dict.fromkeys(passes, "triton") | {trial.which: trial.backend for trial in timed}


def _trials(name: str, entry: Entry, capability: int) -> Iterator[Trial]:
    for key, values in choices(name, capability).items():
        if key not in PASSES:
            yield from (Trial(name, *owner(key), entry | {key: value}, key) for value in values)


def _time(trials: Sequence[Trial], workers: Workers, deadline: float) -> list[Trial]:
    """The trials that passed, the fastest last."""
    timed = []
    for trial, result in workers.run(measure, trials, deadline, alone=True):
        _report(trial, result)
        if not isinstance(result, Failure):
            timed.append((result or 0, trial))
    return [trial for _, trial in sorted(timed, key=lambda pair: -pair[0])]


def _report(trial: Trial, result: Any) -> None:
    what = (
        f"{trial.varied} {json.dumps(trial.entry[trial.varied])}" if trial.varied else f"{trial.which}: {trial.backend}"
    )
    if isinstance(result, Failure):
        print(f"     dropped  {what}: {result.reason}", flush=True)
    else:
        print(f"      passed  {what}" if result is None else f"{result:9.1f} us  {what}", flush=True)
