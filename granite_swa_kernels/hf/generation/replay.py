"""Runs the decode steps of one call of `generate`, from a CUDA graph wherever that gives what the model would."""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache import in_place
from ..compat import CACHE
from ..configs import NAME
from ..mixins import Mixin
from ..notices import say_once
from ..patches import Originals
from . import fused_step, obstacles, step
from .graph import Graph
from .snapshot import Snapshot

PAUSE = 3  # ordinary steps before a step of modules is prepared, so that a text which soon ends pays nothing
PAYBACK = 6  # steps that must be left for a graph to be made
MOST_FAILURES = 3  # of one model
_REPLAY, _OUTPUT = "granite_swa_replay", "granite_swa_output"  # keywords
# With transformers' own, each step has one more position and one more 1 in the mask, and nothing else is new.
_LOOP = ("_sample", "_beam_search", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_ORIGINAL_LOOP = Originals(*((GenerationMixin, name) for name in _LOOP))
OTHER_LOOP = "decoding is assisted, or the loop or its inputs are not transformers' own"
_CHANGED, _FEW = "the model changed between steps", "too few steps"
_paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_failures: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def decode_path(model: nn.Module) -> str:
    """How the model's latest `generate` ran its last decode step and, if that was not replayed, why."""
    return next((_paths[x] for x in model.modules() if x in _paths), "not replayed: no enabled model has generated")


def skip(model: Any, obstacle: str, say: bool = True, fused: bool = False) -> None:
    """`say` is for an obstacle that the user did not choose, and could remove."""
    _paths[model] = f"{'fused and ' * fused}not replayed: {obstacle}"
    if say and getattr(model, "_granite_swa_replays", True) and _uses_a_gpu(model):
        say_once(f"generate does not replay its decode step from a CUDA graph, so it is slower: {obstacle}.")


def _uses_a_gpu(model: Any) -> bool:
    """`model.device` is only that of the embeddings, which may be offloaded."""
    return any(x.is_cuda for x in model.parameters())


class Replaying(Mixin, name="replay"):
    """transformers' loops call `prepare_inputs_for_generation`, and then the model on its result.

    The step is launched in the first of the two, since the device is idle until then. The second hands back its output.
    """

    _granite_swa_replays = True

    @functools.wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("custom_generate") is not None:
            skip(self, OTHER_LOOP)
        return super().generate(*args, **kwargs)

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return _with_replay(self, super()._sample, args, kwargs)

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return _with_replay(self, super()._beam_search, args, kwargs)

    @functools.wraps(GenerationMixin.prepare_inputs_for_generation)  # `generate` checks its keywords against it
    def prepare_inputs_for_generation(self, *args: Any, **inputs: Any) -> Any:
        replay = inputs.pop(_REPLAY, None)
        # A prefill passes the first of these keywords or, in chunks under transformers 5.17, neither.
        is_step = "is_first_iteration" not in inputs and "next_sequence_length" in inputs
        if replay is not None and is_step and (logits := replay(args[0], inputs)) is not None:
            return {_OUTPUT: CausalLMOutputWithPast(logits=logits, **{CACHE: inputs[CACHE]})}
        return super().prepare_inputs_for_generation(*args, **inputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return kwargs[_OUTPUT] if _OUTPUT in kwargs else super().__call__(*args, **kwargs)


def _with_replay(model: Any, loop: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    config, cache = kwargs.get("generation_config"), kwargs.get(CACHE)
    owners = {x for x in (model, *type(model).__mro__) if not vars(x).keys().isdisjoint(_LOOP)}
    if torch.compiler.is_compiling() or not _uses_a_gpu(model):
        skip(model, "generate is compiled" if torch.compiler.is_compiling() else "the model is not on a GPU", say=False)
    elif not model._granite_swa_replays or model.config._attn_implementation != NAME:
        skip(model, "the model was enabled with replay=False, or has another attention", say=False)
    elif config is None or config.is_assistant or owners != {Replaying, GenerationMixin} or not _ORIGINAL_LOOP.intact():
        skip(model, OTHER_LOOP)
    elif model.device.type != "cuda":
        skip(model, "the embeddings are offloaded from the GPU")
    elif cache is None or not kwargs.get("use_cache"):
        skip(model, "use_cache is False")
    elif cache.is_compileable:  # transformers then compiles the step, with CUDA graphs of its own
        skip(model, "the cache is static", say=bool(config.disable_compile))
    else:
        replay = Replay(model, config.max_length or math.inf)
        try:
            return loop(*args, **kwargs, **{_REPLAY: replay})
        finally:
            replay.release()
    return loop(*args, **kwargs)


class Replay:
    """The steps of one call, so no graph outlasts the call, and threads share none."""

    def __init__(self, model: Any, max_length: float) -> None:
        self._model, self._max_length = model, max_length
        self._step: step.Step | None = None
        self._graph: Graph | None = None
        self._snapshot: Any = None
        self._pause: float | None = None  # the ordinary steps before the next is prepared
        self._changes = 0
        skip(model, _FEW, say=False)

    def __call__(self, ids: Tensor, inputs: dict[str, Any]) -> Tensor | None:
        """The logits after the last of `ids`, which the cache has then taken. None leaves the step to the model."""
        replays = self._graph is not None and self._graph.captured
        if self._step is not None:
            if self._step.room < 1:
                self._stop("the cache grows", pause=0, say=False)
            elif not self._step.fits(inputs.get(CACHE)):
                self._stop("the cache was read or changed between steps", self._longer_pause())
            elif not replays and self._snapshot.changed():
                self._stop(_CHANGED, self._longer_pause())
        try:
            if self._step is None:
                self._prepare(ids, inputs)
            if (current := self._step) is None:
                return None
            current.token.copy_(ids[:, -1:])
            logits = current.forward() if (graph := self._graph) is None else graph(current.forward)
        except Exception as error:
            self._fail(error)
            return None
        # A replay runs no Python, and the snapshot keeps what it reads alive. So it can start before this check.
        if replays and self._snapshot.changed():
            self._stop(_CHANGED, self._longer_pause())
            return None
        current.commit()
        if graph is not None and graph.captured:
            _paths[self._model] = f"{'fused and ' * current.fused}replayed from a CUDA graph"
        elif graph is not None and graph.obstacle:
            skip(self._model, graph.obstacle, fused=current.fused)
        return logits

    def release(self) -> None:
        if self._graph is not None:
            self._graph.release()
        self._step = self._graph = self._snapshot = None

    def _stop(self, obstacle: str, pause: float = math.inf, say: bool = True) -> None:
        self.release()
        self._pause = pause
        skip(self._model, obstacle, say)

    def _fail(self, error: Exception) -> None:
        _failures[self._model] = _failures.get(self._model, 0) + (not isinstance(error, torch.OutOfMemoryError))
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        self._stop(f"the capture failed ({cause})", say=False)
        warnings.warn(f"granite_swa_kernels decodes without a CUDA graph, which failed: {cause}", stacklevel=2)

    def _longer_pause(self) -> int:
        """A caller who changes something at every step pays for few captures."""
        self._changes += 1
        return PAUSE << self._changes

    def _prepare(self, ids: Tensor, inputs: dict[str, Any]) -> None:
        model, batch, pays = self._model, len(ids), self._max_length - ids.shape[1] >= PAYBACK
        if self._pause:
            self._pause -= 1
            return None
        device = model.device
        if obstacle := next(obstacles.of_device(device, model.dtype), None):
            return self._stop(obstacle)
        fused = batch == 1 and fused_step.serves(model)  # faster than the modules even with no graph
        if not fused and (self._pause is None or not pays):
            return self._stop(_FEW, PAUSE - 1 if pays else math.inf, say=False)
        if _failures.get(model, 0) >= MOST_FAILURES:
            return self._stop("its captures keep failing")
        modules = list(model.modules())
        found = itertools.chain(obstacles.of_call(model, inputs), obstacles.of_modules(modules, device, batch))
        if obstacle := next(found, None):
            return self._stop(obstacle)
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
        if "forward" in vars(model):  # autocast begins inside it, so only what it has cached shows the dtype
            dtype = inputs[CACHE].layers[0].keys.dtype
            fused = fused and dtype == model.dtype
        if not step.reserve(in_place(inputs[CACHE]), batch, dtype):
            return self._stop("the cache cannot be appended to in place")
        self._snapshot = Snapshot(modules)
        self._step = step.Step(model, inputs, fused)
        self._graph = Graph(device, model, batch) if pays else None
        return skip(model, _FEW, say=False, fused=fused)
