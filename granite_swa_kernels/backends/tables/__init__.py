"""For each class of problem: the options of each kernel, and the backend that `auto` takes for each pass.

`default.json` fits every supported GPU. `sm_<capability>.json` beside it overrides that, and the user's own file from
`tune` overrides both. `granite-swa tune --output` with a shipped file's path updates that file.

The default 16-bit tiles of window and full layers at head dims 64 and 128 were the fastest on an H100 that ran the
`mma.sync` code of A100 and RTX cards. Some spill a few words, which costs less than reading shared memory twice as
often. FP8 prefill has a tile of its own, `triton.fp8`, which `tune` leaves alone.
"""

import functools
import warnings
from pathlib import Path

from .. import device
from ..declaration import Kernel, Options, Pass, ProblemClass
from ..problem import NARROW, CacheProblem, Problem
from . import files
from .files import Entry, Table

SHIPPED = Path(__file__).parent
FEW_ROWS = 32


def class_of(problem: Problem | CacheProblem, work: str | None = None) -> str:
    """Such as `window/d128/16bit`. No boundary between classes lies on a key length, so decoding keeps one kernel."""
    q = problem.q
    if isinstance(problem, CacheProblem):
        work, v = work or "decode", problem.v_cache
    else:
        cu, v = problem.cu_seqlens_q, problem.v
        few = q.shape[-3] * problem.group <= FEW_ROWS * (1 if cu is None else cu.shape[0] - 1)
        work = work or ("decode" if few else prefill_work(problem))
    dim = max(q.shape[-1], v.shape[-1])
    return str(ProblemClass(work, 64 if dim <= 64 else 128 if dim <= 128 else 256, 8 * q.element_size()))


def prefill_work(problem: Problem | CacheProblem) -> str:
    """The work of its class, if it has many queries."""
    return "window" if problem.width <= NARROW else "full"


def entry(problem: Problem | CacheProblem, work: str | None = None) -> Entry:
    return table(device.current().capability)[class_of(problem, work)]


def preferred(problem: Problem | CacheProblem, which: Pass) -> tuple[str, ...]:
    """The backends that `auto` tries before `triton`."""
    if not isinstance(problem, CacheProblem):
        return _named(problem, which)
    hopper = _named(problem, "forward", prefill_work(problem))[-1] == "hopper"
    return ("hopper", decoder(problem)) if hopper else (decoder(problem),)


def _named(problem: Problem | CacheProblem, which: Pass, work: str | None = None) -> tuple[str, ...]:
    """`torch` takes few calls, so where `tune` chose it, the others keep the shipped choice."""
    if (name := entry(problem, work)[which]) != "torch":
        return (name,)
    return name, _shipped(device.current().capability)[class_of(problem, work)][which]


def decoder(problem: CacheProblem) -> str:
    """`tune` times no FP8, on which `cuda` takes fewer instructions. So that gets `cuda` wherever it has won at all."""
    if problem.quantised and table(device.current().capability)["decode/d128/16bit"]["kvcache"] == "cuda":
        return "cuda"
    return str(entry(problem)["kvcache"])


def options(kernel: Kernel[Options], problem: Problem | CacheProblem, work: str | None = None) -> Options:
    return kernel.options(**entry(problem, work)[kernel.key])


def shipped(capability: int) -> Table:
    own = SHIPPED / f"sm_{capability}.json"
    return files.merged(files.read(SHIPPED / "default.json"), files.read(own) if own.exists() else {})


_shipped = functools.cache(shipped)


@functools.cache
def table(capability: int) -> Table:
    base, path = shipped(capability), files.user_path(capability)
    try:
        return files.merged(base, files.read_tuned(path, capability))
    except files.UnusableTableError as error:
        warnings.warn(f"granite_swa_kernels ignores {path}: {error}. Run `granite-swa tune` again.", stacklevel=2)
        return base
