"""The default sets of rows, most important first, and how selectors change them."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from granite_swa_kernels.backends import registry

from .cases import BATCH_LAYOUTS, MODELS, PASSES, Case
from .implementations import IMPLEMENTATIONS, Implementation

GROUPS = {"ours": ("ours",), "peers": ("peer",), "bare": ("bare",), "all": ("ours", "peer", "bare")}
BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}


@dataclass(frozen=True)
class Suite:
    """A grid of cases. Several grids may share a name."""

    name: str
    kind: str = "time"
    models: Sequence[str] = ("2b",)
    layouts: Sequence[str] = ("dense",)
    windows: Sequence[int | None] = (128, None)
    lengths: Sequence[int] = (8192,)
    batches: Sequence[int | None] = (None,)  # None: as many rows as make up BATCH_TOKENS
    passes: Sequence[str] = ("forward", "backward", "both")
    implementations: Sequence[str] = ("auto", "peers")
    smoke_length: int = 512
    draws: int = 0  # so many random cases, in place of the grid


def _model(name: str, pass_: str, **axes: Any) -> Suite:
    axes = {"batches": (1,), "implementations": ("auto", "cudnn", "torch-flash", "transformers")} | axes
    return Suite(name, "model", windows=(128,), passes=(pass_,), **axes)


def _libraries(**axes: Any) -> tuple[Suite, Suite]:
    axes = {"windows": (128,), "batches": (4,), "implementations": ("auto", "transformers")} | axes
    return (
        Suite("libraries", "library", passes=("pipeline", "batching", "lora"), **axes),
        Suite("libraries", "library", layouts=("packed",), passes=("sft",), **axes),
    )


def _decode(name: str, kind: str, names: Sequence[str], full: Sequence[tuple[int, int]], **axes: Any) -> list[Suite]:
    """`full` has the (batch, length) of the full layers."""
    axes = {"passes": ("step",), "implementations": names} | axes
    window = Suite(name, kind, windows=(128,), batches=(1, 64), **axes)
    return [*(Suite(name, kind, windows=(None,), batches=(b,), lengths=(n,), **axes) for b, n in full), window]


def _serving(name: str, kind: str, decoders: Sequence[str], prefillers: Sequence[str], **axes: Any) -> list[Suite]:
    grid = partial(Suite, name, kind, batches=(64,), passes=("single",), implementations=decoders, **axes)
    mix = partial(grid, windows=(None,), passes=("mix",), implementations=prefillers)
    return [
        grid(layouts=("ragged",), lengths=(1500,), passes=("single", "drafts")),
        grid(layouts=("skewed",), lengths=(65536,)),
        grid(layouts=("paged", "fp8")),
        grid(layouts=("paged",), batches=(2,), passes=("prefill-chunk",), implementations=prefillers),
        *(mix(layouts=("skewed",), batches=(b,), lengths=(n,)) for b, n in ((2, 8192), (9, 32768))),
        *(mix(layouts=("ragged",), batches=(b,), lengths=(n,)) for b, n in ((4, 4000), (24, 1500))),
    ]


def _training(**axes: Any) -> list[Suite]:
    """Short, many and wide: where kernels that were tuned at the headline shape have lost."""
    grid = partial(Suite, "training", **axes)
    short = (1, 512), (1, 2048), (1, 8192), (256, 128)
    return [
        grid(windows=(64, 128, 256, 512, 1024, 4096, None)),
        *(grid(windows=(128,), batches=(b,), lengths=(n,)) for b, n in short),
        *(grid(windows=(None,), batches=(b,), lengths=(n,)) for b, n in ((4, 2048), (16, 2048), (64, 512))),
        grid(windows=(None,), layouts=("ragged",), batches=(72,), lengths=(300,)),
        grid(windows=(None,), models=("3b", "gpt-oss")),
    ]


_LONG_AND_MANY = (1, 131072), (64, 8192)
_OUR_DECODERS = ("triton", "cuda")
_BARE = ("cudnn-bare", "torch-flash-bare", "fa3-bare", "sdpa")  # The hardest to beat, and none compiles for long.
_DECODERS = ("auto", *_OUR_DECODERS, "torch-flash", "torch-cudnn", "flex", "fa2", "fa3", "fa3-fwd", "fa4", *_BARE[1:])
_SERVERS = ("auto", "triton", "vllm-fa3", "vllm-fa3-bare", "vllm-triton")
_INVARIANT = ("invariant", "triton")
# Too few keys to give each SM several of the fixed splits.
_SMALL_STEP: dict[str, Any] = {
    "layouts": ("skewed",),
    "windows": (None,),
    "batches": (16,),
    "lengths": (20000,),
    "passes": ("single",),
}
_COMPILED = ("auto", "cudnn", "torch-flash", "flex", "fla")
# transformers' dense attention takes about a second a row on long inputs, mostly to run out of memory.
_FUSED = ("auto", *_BARE, *(name for name, x in IMPLEMENTATIONS.items() if x.role == "peer" and x.compiles))
_HARDEST = ("auto", *_BARE)
_EVERY = (*_FUSED, "peers")
_ON_HOST: dict[str, Any] = {"batches": (1,), "passes": ("inference", "forward", "both", "chain")}
_CHANGING: dict[str, Any] = {"batches": (1,), "lengths": (1024,), "passes": ("inference", "both", "chain")}
_APART: dict[str, Any] = {"passes": ("forward", "backward")}
_GPU_BACKENDS = [backend for backend in registry.BACKENDS if backend not in ("eager", "torch")]
_DECODING = ("auto", "no-replay", "torch-flash", "transformers")
_ON_CPU: dict[str, Any] = {"models": ("2b-slice",), "lengths": (512,), "implementations": ("auto", "transformers")}
_FLASH_API: dict[str, Any] = {"layouts": ("dense", "packed"), "passes": ("both",)}
_WITH_ROPE: dict[str, Any] = {"windows": (128,), "passes": ("forward", "both")}
_SWITCHED = _ON_CPU | {"implementations": ("auto", "by-name", "transformers")}
_SHORT_AND_LONG = _ON_CPU | {"models": ("2b-group",), "lengths": (512, 8192)}
_AT_4K: dict[str, Any] = {"lengths": (4096,), "implementations": ("auto", "transformers", "compiled")}
_LAYOUTS = ("dense", "padded", "packed")

SUITES = {
    "cuda": (
        Suite("headline", implementations=("all",)),
        *_decode("decode", "cache", _DECODERS, _LONG_AND_MANY),
        Suite("decode", "cache", windows=(128,), batches=(1,), passes=("call",), implementations=_DECODERS),
        *_serving("serving", "serving", _SERVERS, _SERVERS),
        Suite("invariant", layouts=("dense", "packed"), passes=("forward", "both"), implementations=_INVARIANT),
        *_serving("invariant", "serving", (*_INVARIANT, "vllm-unsplit"), (*_INVARIANT, "vllm-unsplit")),
        Suite("invariant", "serving", implementations=(*_INVARIANT, "vllm-unsplit"), **_SMALL_STEP),
        Suite("host", "host", lengths=(256,), implementations=_EVERY, **_ON_HOST),
        Suite("changing", "changing", implementations=("auto", "flash-api", *_BARE[1:]), **_CHANGING),
        Suite("chain", lengths=(512, 8192), batches=(1,), passes=("chain",), implementations=_HARDEST),
        Suite("rope", "rope", implementations=("auto", "by-name", "transformers-flex", "flex"), **_WITH_ROPE),
        Suite("shapes", models=("3b", "gpt-oss"), implementations=_FUSED),
        Suite("batches", layouts=("padded", "packed"), implementations=_FUSED),
        Suite("stack", "stack", windows=(128,), passes=("forward", "both"), implementations=_FUSED),
        *_training(implementations=_HARDEST),
        Suite("drawn", passes=("forward", "both"), implementations=_HARDEST, draws=12),
        Suite("held", "held", implementations=_HARDEST, **_APART),
        _model("train", "train", lengths=(8192, 2048)),
        _model("generate", "prefill"),
        _model("generate", "decode", lengths=(2048,), batches=(1, 8), implementations=_DECODING),
        Suite("flash-api", implementations=("flash-api",), **_FLASH_API),
        _model(
            "switches", "train", layouts=_LAYOUTS, lengths=(2048,), batches=(4,), implementations=("auto", "by-name")
        ),
        _model("switches", "decode", lengths=(2048,), implementations=("by-name", "static-cache")),
        *_decode("caches", "cache", _OUR_DECODERS, _LONG_AND_MANY[:1], layouts=("paged", "fp8")),
        *_decode("caches", "cache", _DECODERS, _LONG_AND_MANY[:1], passes=("chunk",)),
        Suite("wide", windows=(4096,), implementations=_FUSED),
        Suite("lengths", lengths=(256, 2047, 32768), implementations=_EVERY, smoke_length=333, **_APART),
        Suite("long", windows=(128,), lengths=(131072,), implementations=_FUSED, smoke_length=1024, **_APART),
        Suite("first-call", "first-call", windows=(128,), implementations=_COMPILED, **_APART),
        Suite("first-call", "first-call", windows=(None,), implementations=("auto",), **_APART),
        Suite(
            "long", windows=(None,), lengths=(131072,), passes=("forward",), implementations=_FUSED, smoke_length=1024
        ),
        *_libraries(lengths=(1024,)),
        _model("generate-4k", "decode", **_AT_4K),
        _model("generate-4k", "decode", lengths=(4096,), batches=(8,), implementations=("auto", "no-replay")),
    ),
    "cpu": (
        Suite("headline", lengths=(2048,), passes=("inference", "backward", "both"), implementations=("all",)),
        Suite("rope", "rope", lengths=(2048,), implementations=("auto", "by-name", "transformers"), **_WITH_ROPE),
        Suite("shapes", models=("3b", "gpt-oss"), lengths=(1024,), batches=(1,), passes=("inference",)),
        Suite("batches", layouts=("padded", "packed"), lengths=(1024,), passes=("inference",)),
        Suite("stack", "stack", windows=(128,), lengths=(512,), batches=(1,), passes=("inference",)),
        Suite("drawn", passes=("inference", "both"), implementations=("auto", "bare"), draws=6),
        _model("train", "train", **_ON_CPU),
        _model("generate", "prefill", **_ON_CPU),
        _model("generate", "decode", **_ON_CPU),
        Suite("flash-api", lengths=(1024,), implementations=("auto", "flash-api"), **_FLASH_API),
        _model("switches", "train", layouts=_LAYOUTS, batches=(2,), **_SWITCHED),
        _model("switches", "decode", **_ON_CPU | {"implementations": ("by-name", "static-cache")}),
        Suite("lengths", lengths=(256, 1023, 4096), passes=("inference",), smoke_length=333),
        *_decode("decode", "cache", ("auto", "torch-cpu", "sdpa", "transformers"), ((1, 32768), (16, 1000))),
        Suite("counts", "count", lengths=(1024,), batches=(1,), implementations=_GPU_BACKENDS),
        *_decode("decode-counts", "cache-count", _OUR_DECODERS, _LONG_AND_MANY),
        *_serving("serving-counts", "serving-count", _OUR_DECODERS, ("triton", "hopper")),
        Suite(
            "invariant-counts", "count", lengths=(2048,), batches=(1,), passes=("forward",), implementations=_INVARIANT
        ),
        *(x for x in _serving("invariant-counts", "serving-count", _INVARIANT, _INVARIANT) if "paged" not in x.layouts),
        Suite("invariant-counts", "serving-count", implementations=_INVARIANT, **_SMALL_STEP),
        _model("memory", "prefill", **_SHORT_AND_LONG),
        _model("memory", "train", **_SHORT_AND_LONG),
        *_libraries(models=("2b-slice",), lengths=(256,), smoke_length=160),
        _model("generate-4k", "decode", **_ON_CPU | _AT_4K),
    ),
}
SUITE_NAMES = list(dict.fromkeys(suite.name for device in SUITES.values() for suite in device))


@dataclass(eq=False)
class Job:
    """The rows to measure on one case."""

    suite: str
    case: Case
    rows: list[tuple[Implementation, str]]  # each with its pass


def plan(
    device: str, names: Sequence[str] = (), smoke: bool = False, seed: int = 0, **selectors: Sequence[Any]
) -> list[Job]:
    """The named suites, or all. Each selector replaces the field of `Suite` that has its name."""
    known = list(dict.fromkeys(suite.name for suite in SUITES[device]))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no suite {', '.join(unknown)} on {device}; the suites are {', '.join(known)}")
    jobs: list[Job] = []
    for suite in (grid for x in SUITES[device] for grid in _drawn(x, device, seed)[: 1 if smoke else None] or [x]):
        if names and suite.name not in names:
            continue
        suite = replace(_smoke(suite) if smoke else suite, **selectors)  # type: ignore[arg-type]
        passes = [pass_ for pass_ in suite.passes if pass_ in PASSES[suite.kind]]
        implementations = _resolve(suite.implementations, device)
        for model, layout, length, batch, window in itertools.product(
            suite.models, suite.layouts, suite.lengths, suite.batches, suite.windows
        ):
            batch = batch or max(1, BATCH_TOKENS[device] // length)
            case = Case(suite.kind, MODELS[model], layout, batch, length, window, device)
            taken = [row for job in jobs if job.case == case for row in job.rows]
            if rows := [row for row in itertools.product(implementations, passes) if row not in taken]:
                jobs.append(Job(suite.name, case, rows))
    if not jobs:
        raise ValueError("these selectors leave no row: the chosen suites have none of the chosen passes")
    return jobs


def _drawn(suite: Suite, device: str, seed: int) -> list[Suite]:
    """Cases that nothing was tuned to. A third have window 128, a third are full, and a third have any window."""
    draw, most, cases = random.Random(seed), BATCH_TOKENS[device], []

    def between(low: int, high: int) -> int:
        return round(low * math.pow(high / low, draw.random()))

    for i in range(suite.draws):
        tokens = between(most // 16, most)
        length = between(32, tokens)
        case: dict[str, Any] = {"lengths": (length,), "batches": (tokens // length,)}
        case |= {"models": (draw.choice(("2b", "3b", "gpt-oss")),), "layouts": (draw.choice(BATCH_LAYOUTS),)}
        cases.append(replace(suite, windows=((128, None, between(8, length))[i % 3],), **case))
    return cases


def _smoke(suite: Suite) -> Suite:
    """One short case of the suite. The headline keeps both windows, since some peers run only one of them."""
    windows = suite.windows if suite.name == "headline" else suite.windows[:1]
    batch = 2 if suite.batches == (None,) else 1
    return replace(suite, models=suite.models[-1:], windows=windows, lengths=(suite.smoke_length,), batches=(batch,))


def _resolve(names: Sequence[str], device: str) -> list[Implementation]:
    return [
        x
        for x in IMPLEMENTATIONS.values()
        if x.name in names or (device in x.devices and any(x.role in GROUPS.get(name, ()) for name in names))
    ]
