"""Runs the decode steps of one call of `generate`, from a CUDA graph wherever that gives what the model would."""

import itertools
import math
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from . import capture, fused_step, obstacles, step
from .cache import in_place
from .compat import CACHE
from .snapshot import Snapshot

PAUSE = 3  # ordinary steps before a step of modules is prepared, so that a text which soon ends pays nothing
PAYBACK = 6  # steps that must be left for a graph to be made
MOST_FAILURES = 3  # of one model
_CHANGED = "the model changed between steps"
_paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_failures: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def decode_path(model: nn.Module) -> str:
    """How the model's latest `generate` ran its last decode step and, if that was not replayed, why."""
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return next((_paths[part] for part in parts if part in _paths), "not replayed: no model that replays has generated")


def note(model: nn.Module, obstacle: str) -> None:
    _paths[model] = f"not replayed: {obstacle}"


class Replay:
    """It lives in the call's `model_kwargs`, so no graph outlasts the call, and threads share none."""

    def __init__(self, model: Any, config: GenerationConfig, call: FrameType) -> None:
        self._model, self._max_length = model, config.max_length or math.inf
        self._sampler = capture.Sampler(call) if config.do_sample and capture.MARKS_GENERATOR else None
        self._step: step.Step | None = None
        self._graph: capture.Graph | None = None
        self._snapshot: Any = None
        self._pause: float | None = None  # the ordinary steps before the next is prepared
        self._changes = 0
        note(model, "transformers' own loop has made no step on a cache")

    def __call__(self, ids: Tensor, inputs: dict[str, Any]) -> Tensor | None:
        """The logits after the last of `ids`, which the cache has then taken. None leaves the step to the model."""
        if self._sampler is None:
            return self._run(ids, inputs)
        self._sampler.rest()
        try:
            return self._run(ids, inputs)
        finally:
            self._sampler.resume()

    def stop(self, obstacle: str, pause: float = math.inf) -> None:
        self._step = self._graph = self._snapshot = None
        self._pause = pause
        note(self._model, obstacle)

    def _run(self, ids: Tensor, inputs: dict[str, Any]) -> Tensor | None:
        replays = self._graph is not None and self._graph.captured
        if self._step is not None:
            if not self._step.fits(inputs.get(CACHE)):
                self.stop("the cache was read or changed", self._longer_pause() if self._step.room else 0)
            elif not replays and self._snapshot.changed():
                self.stop(_CHANGED, self._longer_pause())
        try:
            if self._step is None:
                self._prepare(ids, inputs)
            if (current := self._step) is None:
                return None
            current.token.copy_(ids[:, -1:])
            logits = current.forward() if self._graph is None else self._graph(current.forward)
        except Exception as error:
            self._fail(error)
            return None
        # A replay runs no Python, and the snapshot keeps what it reads alive. So it can start before this check.
        if replays and self._snapshot.changed():
            self.stop(_CHANGED, self._longer_pause())
            return None
        current.commit()
        if self._graph is not None and self._graph.captured:
            _paths[self._model] = f"{'fused and ' * current.fused}replayed from a CUDA graph"
        return logits

    def _fail(self, error: Exception) -> None:
        _failures[self._model] = _failures.get(self._model, 0) + (not isinstance(error, torch.OutOfMemoryError))
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        self.stop(f"the capture failed ({cause})")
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
            return self.stop(obstacle)
        fused = batch == 1 and fused_step.serves(model)  # faster than the modules even with no graph
        if not fused and (self._pause is None or not pays):
            return self.stop("too few steps", PAUSE - 1 if pays else math.inf)
        if _failures.get(model, 0) >= MOST_FAILURES:
            return self.stop("its captures keep failing")
        modules = list(model.modules())
        found = itertools.chain(obstacles.of_call(model, inputs), obstacles.of_modules(modules, device, batch))
        if obstacle := next(found, None):
            return self.stop(obstacle)
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
        if not step.reserve(in_place(inputs[CACHE]), batch, dtype):
            return self.stop("the cache cannot be appended to in place")
        self._snapshot = Snapshot(model, modules)
        self._step = step.Step(model, inputs, fused)
        self._graph = capture.Graph(device, model, batch) if pays else None
        _paths[model] = f"{'fused and ' * fused}not replayed: {'no graph yet' if pays else 'too few steps'}"
        return None
