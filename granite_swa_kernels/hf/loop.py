"""Puts `Replay` into transformers' loops, which call `prepare_inputs_for_generation` and then the model on its result.

The step is launched in the first of the two, since the device is idle until then. The second hands back its output.
"""

import inspect
import sys
import threading
import weakref
from typing import Any

from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from .compat import CACHE
from .override import Override

REPLAY, _OUTPUT = "granite_swa_replay", "granite_swa_output"  # keywords
_LOOPS = {id(inspect.unwrap(loop).__code__) for loop in (GenerationMixin._sample, GenerationMixin._beam_search)}
_lock = threading.Lock()


class PrepareInputs(Override):
    name = "prepare_inputs_for_generation"

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` checks its keywords against it."""
        return inspect.signature(getattr(type(model := self.model), self.name).__get__(model))

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        model, replay = self.model, inputs.pop(REPLAY, None)
        if replay is not None and id(sys._getframe(1).f_code) in _LOOPS and inputs["use_cache"]:
            if not isinstance(model._compiled_call_impl, _HandBack | None):
                replay.stop("the model is compiled")
            elif (logits := replay(args[0], inputs)) is not None:
                _HandBack.expect(model)
                return {_OUTPUT: CausalLMOutputWithPast(logits=logits, **{CACHE: inputs[CACHE]})}
        return getattr(type(model), self.name)(model, *args, **inputs)


class _HandBack:
    """Stands where `Module.compile` puts its function, only while some thread has an output to collect.

    A `forward` that stayed on the model would be traced by the compiler, and shared by `DataParallel`'s copies.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._expected = weakref.ref(model), 0

    @classmethod
    def expect(cls, model: Any) -> None:
        with _lock:
            own = vars(model)["_compiled_call_impl"] = model._compiled_call_impl or cls(model)
            own._expected += 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if _OUTPUT not in kwargs:
            return model._call_impl(*args, **kwargs)
        with _lock:
            self._expected -= 1
            if not self._expected:
                vars(model)["_compiled_call_impl"] = None
        return kwargs[_OUTPUT]
