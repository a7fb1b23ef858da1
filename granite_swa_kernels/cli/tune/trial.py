"""Runs one pass of one backend with given options. Only worker processes call these functions."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import oracle
from ...backends import device, plans, tables
from ...backends.declaration import CLASSES, Pass
from ...backends.dispatch import RefusedError
from ...backends.problem import Gradients
from ...backends.tables.files import Entry
from ...ops.arguments import Attention
from ...ops.attention import attention, attention_backward
from ..calls import WINDOW, CacheCall, Layer, padding
from ..machine import simulated

Shape = tuple[int, int, int]  # batch, queries, keys
# The checked shapes have ragged edges, and several tiles for each block of a persistent kernel.
CHECKED: dict[str, Shape] = {"window": (6, 1037, 1037), "full": (6, 1037, 1037), "decode": (3, 2, 333)}
# A timed call must keep the GPU busy for longer than the host takes to make the next.
TIMED: dict[str, Shape] = {"window": (4, 8192, 8192), "full": (2, 8192, 8192), "decode": (32, 1, 16384)}
# Between them they take every path through a decode kernel.
CACHE_LAYOUTS: list[dict[str, Any]] = [
    {"queries": 1, "ring": True, "window": WINDOW},
    {"queries": 16, "ring": True, "window": WINDOW},
    {"queries": 6, "ring": True, "window": WINDOW, "num_splits": 2},
    {"queries": 2, "page_size": 16, "num_splits": 1},
    {"queries": 2, "page_size": 16, "fp8": True, "num_splits": 3},
]


class Trial(NamedTuple):
    name: str  # the class
    backend: str
    which: Pass
    entry: Entry  # the class's whole entry
    varied: str | None = None  # the key of `entry` that is on trial


def warm(trial: Trial) -> None:
    """Puts the trial's kernels in Triton's cache on disk."""
    _prepare(trial, CHECKED)[0]()
    for layout in _layouts(trial) if trial.varied is None else ():
        with contextlib.suppress(RefusedError):
            _prepare(trial, CHECKED, **layout)[0]()
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # so that a fault or a hang counts against this trial


def measure(trial: Trial) -> float | None:
    """Microseconds a call, or None on a simulated device. Raises if the result is wrong."""
    import triton

    call, check = _prepare(trial, CHECKED)
    call()
    check()
    if trial.varied is None:  # `auto` will send these to the backend too, and they take other paths through it
        for layout in _layouts(trial):
            with contextlib.suppress(RefusedError):  # unless it refuses them
                call, check = _prepare(trial, CHECKED, **layout)
                call()
                check()
    if simulated():
        return None
    call = _prepare(trial, TIMED)[0]
    quartiles = triton.runtime.driver.active.get_benchmarker()(call, quantiles=[0.25, 0.5, 0.75], warmup=5, rep=20)
    return 1e3 * float(quartiles[1])


def _layer(name: str) -> Layer:
    kind = CLASSES[name]
    return Layer(device.current().memory, dim=kind.dim, dtype=torch.bfloat16 if kind.bits == 16 else torch.float32)


@functools.lru_cache(maxsize=2)
def _inputs(name: str, shape: Shape) -> list[Tensor]:
    batch, queries, keys = shape
    return _layer(name).inputs((batch, queries), (batch, keys))


def _layouts(trial: Trial) -> list[dict[str, Any]]:
    """A mask with padding and holes, and the same tokens packed, with an empty sequence and rows after the last."""
    if trial.which == "kvcache":
        return CACHE_LAYOUTS
    (batch, queries, keys), where = CHECKED[trial.name.partition("/")[0]], device.current().memory
    shares = torch.tensor([0, 0.01, 0.01, 0.3, 0.95], device=where)
    cu_q, cu_k = ((shares * batch * length).int() for length in (queries, keys))
    return [{"key_mask": padding(batch, keys, where)}, {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}]


def _prepare(trial: Trial, shapes: dict[str, Shape], **layout: Any) -> tuple[Callable[[], Any], Callable[[], None]]:
    """The call, and the check of its results."""
    work = trial.name.partition("/")[0]
    tables.table(device.current().capability)[trial.name] = trial.entry
    plans.clear()
    torch.manual_seed(0)
    if trial.which == "kvcache":
        batch, queries, keys = shapes[work]
        queries = layout.pop("queries", 8 if trial.varied == "triton.chunk" else queries)
        cached = CacheCall(_layer(trial.name), [keys] * batch, [queries] * batch, backend=trial.backend, **layout)
        return cached.attend, lambda: cached.check(cached.run())
    q, k, v, sinks, dout = _inputs(trial.name, shapes[work])
    window, left = (WINDOW, WINDOW - 1) if work == "window" else (None, None)
    key_mask, cu_q, cu_k = (layout.get(name) for name in ("key_mask", "cu_seqlens_q", "cu_seqlens_k"))
    if cu_q is not None:
        q, k, v, dout = (x.flatten(0, 1) for x in (q, k, v, dout))
    # Without an offset on the device, a few queries would go to the cache's kernel and not to the one on trial.
    offsets = torch.tensor(k.shape[1] - q.shape[1], device=q.device) if work == "decode" and cu_q is None else None
    batching = key_mask, offsets, cu_q, cu_k
    arguments = Attention(q, k, v, sinks, *batching, None, None, left, 0, None, 0.0, None, trial.backend)
    # The forward pass before a backward trial is not on trial, and may not even be this backend's.
    given = attention(*arguments._replace(backend="triton")) if trial.which == "backward" else ()
    results: dict[str, Tensor] = {}

    def call() -> None:
        if given:
            results.update(Gradients(*attention_backward(*given, dout, None, *arguments))._asdict())
        else:
            results["out"], results["lse"] = attention(*arguments)

    def check() -> None:
        """A second call gets memory that held NaN, and not an earlier trial's right answer."""
        for name in list(results):
            results.pop(name).fill_(torch.nan)
        call()
        oracle.check(results, q, k, v, sinks, dout=dout if given else None, window=window, **layout)

    return call, check
