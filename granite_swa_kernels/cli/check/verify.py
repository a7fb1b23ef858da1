"""The test that every call must pass: right at first, and the same each time after."""

from collections.abc import Callable

import torch

from ..backend_log import BackendLog, Use
from ..calls import Results, same_bits
from ..workers import note

_SUMMED_IN_ANY_ORDER = ("dq", "dk", "dv")  # by a backward pass that does not promise to repeat


def watch(run: Callable[[], Results]) -> tuple[Results, set[Use]]:
    """Runs the work, and tells the command of each backend before that starts."""
    uses = set()

    def listen(use: Use) -> None:
        uses.add(use)
        note(use)

    with BackendLog(listen):
        return run(), uses


def verify(run: Callable[[], Results], check: Callable[[Results], None], repeats: int) -> None:
    """A repeat must have the first run's bits. Of gradients that need not, the furthest from those is checked too."""
    results, uses = watch(run)
    check(first := {name: x.clone() for name, x in results.items()})
    free = () if all(use.repeatable for use in uses) else _SUMMED_IN_ANY_ORDER
    furthest, distances = Results(), dict.fromkeys(free, 0.0)
    for repeat in range(repeats):
        while results:  # so that the next run gets memory that held NaN, and not the right answer
            results.popitem()[1].fill_(torch.nan)
        results = run()
        for name in results:
            if name in free:
                distance = (results[name] - first[name]).abs().nan_to_num(torch.inf).max().item()
                if distance > distances[name]:
                    furthest[name], distances[name] = results[name].clone(), distance
            elif not same_bits(results[name], first[name]):
                raise AssertionError(f"{name} differs between run 1 and run {repeat + 2} of one call, as in a race")
    if furthest:
        check(furthest)
