"""The report, in Markdown. It is meant to be published, so it names no path and no host."""

import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...backends import switches
from ..backend_log import Use
from ..workers import Failure
from .timings import OURS, Work

Times = dict[Work, dict[str, float | Failure]]  # microseconds, by kernel
_PATH = re.compile(
    r"""
    (['"]) (?:-[IL])? [~.]*/ .*? \1             # in quotes
    | (?<![\w/]) (?:-[IL])? [~.]*/ [^\s:]*[^\s:,)]  # bare, perhaps as a compiler's option
      (?:\ [^\s:/]+/ [^\s:]*[^\s:,)])*           # and going on after a space
    """,
    re.VERBOSE,
)


@dataclass
class Outcome:
    result: str | Failure = "not run"
    uses: set[Use] = field(default_factory=set)
    way_round: frozenset[str] = frozenset()  # words of GRANITE_SWA_DISABLE with which it no longer fails

    @property
    def failed(self) -> bool:
        return isinstance(self.result, Failure)

    @property
    def out_of_memory(self) -> bool:
        return isinstance(self.result, Failure) and "out of memory" in self.result.reason

    @property
    def backends(self) -> list[str]:
        return sorted({use.backend for use in self.uses})


def report(
    facts: Mapping[str, str], scope: str, outcomes: Mapping[str, Outcome], times: Times | str, disabled: frozenset[str]
) -> str:
    """`times` may be the reason why there are none. `disabled` is what the user had switched off already."""
    sections = (
        [f"## granite-swa check: {'FAILED' if anything_wrong(outcomes, times) else 'passed'}", "", scope],
        [f"- {label}: {_plain(value)}" for label, value in facts.items()],
        _results(outcomes),
        _failures(outcomes, disabled),
        [times] if isinstance(times, str) else _timings(times),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def anything_wrong(outcomes: Mapping[str, Outcome], times: Times | str) -> bool:
    """One of torch's kernels may well not run on this GPU. Ours must."""
    ours = () if isinstance(times, str) else (found[OURS] for found in times.values())
    return any(outcome.failed for outcome in outcomes.values()) or any(isinstance(x, Failure) for x in ours)


def described(result: str | Failure) -> str:
    return f"FAILED: `{_plain(result.reason)}`" if isinstance(result, Failure) else _plain(result)


def _results(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for part, outcome in outcomes.items():
        result = "FAILED" if outcome.failed else described(outcome.result)
        groups.setdefault((result, ", ".join(outcome.backends)), []).append(part)
    yield from ("| Result | Backends | Parts |", "|---|---|---|") if groups else ()
    for (result, backends), parts in sorted(groups.items()):
        yield f"| {result} | {backends} | {', '.join(parts)} |"


def _failures(outcomes: Mapping[str, Outcome], disabled: frozenset[str]) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for part, outcome in outcomes.items():
        if outcome.failed:
            words = ",".join(sorted(outcome.way_round))
            way = f"It does not fail without `{words}`." if words else "No way round it was found."
            groups.setdefault(f"{described(outcome.result)}. {way}", []).append(part)
    yield from (f"- **{', '.join(parts)}** {text}" for text, parts in groups.items())
    if needed := frozenset[str]().union(*(outcome.way_round for outcome in outcomes.values())):
        setting = f"export {switches.VARIABLE}={','.join(sorted(needed | disabled))}"
        yield from ("", "The way round: set this before your program starts, and run the check again with it.")
        yield from ("", "```sh", setting, "```")


def _timings(times: Times) -> Iterator[str]:
    yield "| Device time, 2b model, bfloat16 | Ours | torch's best, without sinks | Speed-up |"
    yield "|---|---|---|---|"
    for work, found in times.items():
        ours, peers = found[OURS], [(x, name) for name, x in found.items() if name != OURS and isinstance(x, float)]
        best = "{:,.0f} us, {}".format(*min(peers)) if peers else "none ran"
        if isinstance(ours, Failure):
            yield f"| {work} | {described(ours)} | {best} | |"
        else:
            yield f"| {work} | {ours:,.0f} us | {best} | {f'{min(peers)[0] / ours:.2f}x' if peers else ''} |"


def _plain(text: str) -> str:
    """One line, without paths, this host's name, or what would end a table's cell or a span of code."""
    text = _PATH.sub("PATH", text)
    name = socket.gethostname().partition(".")[0]
    text = re.sub(rf"\b{re.escape(name)}\b(\.[\w-]+)*", "HOST", text) if name else text
    return " ".join(text.translate(str.maketrans("`|", "'/")).split())
