"""The parts of the check, and what a worker process does with one."""

import os
import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...backends import switches
from ..calls import WINDOW
from . import serving, training
from .size import Size

# A part raises if it fails. It may return what the report says of it in place of "passed".
Part = Callable[[Size], str | None]


def _generate(size: Size, batch: int) -> str | None:
    try:
        from . import generation
    except ImportError as error:
        if error.name != "transformers":
            raise
        return "skipped: it needs transformers 5.17 or newer"
    return generation.generate(size, batch)


# Between them these launch every kernel that `auto` can pick. The slowest to compile come first.
QUICK: dict[str, Part] = {
    "generate": partial(_generate, batch=1),
    "generate-batch": partial(_generate, batch=2),
    "full-invariant": partial(serving.invariant, window=None),
    "window": partial(training.dense, window=WINDOW),
    "full": partial(training.dense, window=None),
    "window-packed": partial(training.packed, window=WINDOW),
    "full-packed": partial(training.packed, window=None),
    "window-short": partial(training.dense, window=WINDOW, batch=1),
    "full-softcap": partial(training.dense, window=None, softcap=30.0),
    "window-prefill": partial(serving.prefill, window=WINDOW),
    "full-prefill": serving.prefill,
    "full-prefill-d64": partial(serving.prefill, dim=64),
    "decode": serving.decode,
    "decode-alone": partial(serving.decode, alone=True),
    "ring": partial(serving.decode, queries=4, ring=True, window=WINDOW),
    "pages": partial(serving.decode, page_size=16),
    "fp8": partial(serving.decode, page_size=16, fp8=True),
    "crowd": serving.crowd,
    "graph": serving.graph,
    "rope": training.rope,
}
# The others compile those kernels with other tiles and options.
_LAYERS: dict[str, dict[str, Any]] = {
    "d64": {"dim": 64},
    "d256-float16": {"dim": 256, "dtype": torch.float16},
    "float32": {"dtype": torch.float32},
}
PARTS: dict[str, Part] = QUICK | {
    **{
        f"{work}-{name}": partial(training.dense, window=window, **options)
        for name, options in (_LAYERS | {"padded": {"padded": True}}).items()
        for work, window in (("window", WINDOW), ("full", None))
    },
    "window-invariant": partial(serving.invariant, window=WINDOW),
    "invariant-gradients": partial(training.dense, window=None, batch_invariant=True),
    "full-packed-long": partial(training.packed, window=None, long=True),
    "full-prefill-fp8": partial(serving.prefill, fp8=True),
    **{f"decode-{name}": partial(serving.decode, layer=layer) for name, layer in _LAYERS.items()},
}


class Task(NamedTuple):
    part: str
    size: Size
    disabled: frozenset[str]  # the words of GRANITE_SWA_DISABLE


def run_part(task: Task) -> str:
    os.environ[switches.VARIABLE] = ",".join(task.disabled)
    # These say that a kernel did not compile or a capture failed. The report names an ignored table in its own place.
    warnings.filterwarnings("error", "granite_swa_kernels (?!ignores)")
    warnings.filterwarnings("ignore", "granite_swa_kernels ignores")
    random.seed(0)
    torch.manual_seed(0)
    return PARTS[task.part](task.size) or "passed"
