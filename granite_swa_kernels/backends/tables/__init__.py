"""For each class of problem: the tiles of each kernel, and the backend that `auto` takes for each pass.

`default.json` fits every supported GPU. `sm_<capability>.json` beside it overrides that, and the user's own file from
`tune` overrides both.
"""

import functools
import json
from pathlib import Path
from typing import Any

from .. import device
from ..problem import Problem

Entry = dict[str, Any]
Table = dict[str, Entry]
SHIPPED = Path(__file__).parent
NARROW = 129  # the widest window that 64 queries see within three tiles of 64 keys
FEW_ROWS = 32


def class_of(problem: Problem, work: str | None = None) -> str:
    """Such as `window/d128/16bit`. No class boundary lies on a key length, so decoding never changes kernel."""
    q, cu = problem.q, problem.cu_seqlens_q
    sequences = 1 if cu is None else cu.shape[0] - 1
    if work is None and q.shape[-3] * problem.group <= FEW_ROWS * sequences:
        work = "decode"
    elif work is None:
        work = "window" if problem.width <= NARROW else "full"
    dim = max(q.shape[-1], problem.v.shape[-1])
    return f"{work}/d{64 if dim <= 64 else 128 if dim <= 128 else 256}/{8 * q.element_size()}bit"


def entry(problem: Problem, work: str | None = None) -> Entry:
    return table(device.current().capability)[class_of(problem, work)]


@functools.cache
def table(capability: int) -> Table:
    result: Table = {}
    for path in (SHIPPED / "default.json", SHIPPED / f"sm_{capability}.json"):
        if path.exists():
            for name, values in json.loads(path.read_text())["classes"].items():
                result.setdefault(name, {}).update(values)
    return result
