"""Finds other people's changes to a model's code, since a fused path may run only where it computes the same."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import GenerationMixin

_LIBRARIES = ("torch.", "transformers.", "kernels.")
# These change nothing. They stay on a model that was asked for hidden states, checkpoints, or ran under the name alone.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils", "granite_swa_kernels.hf.cache")
# accelerate, and so `Trainer`, leaves a model's forward under autocast, with its outputs cast to float32.
_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")


class Originals:
    """Methods of classes and functions of Python modules, each given as its owner and its name."""

    def __init__(self, *places: tuple[Any, str]) -> None:
        self._places = [(x, name, getattr(x, name) if _is_original(x, name) else None) for x, name in places]

    def intact(self) -> bool:
        """Whether all are as their library wrote them, however long before or after `enable` a patch was made."""
        for owner, name, original in self._places:  # noqa: SIM110, a generator is slower
            if getattr(owner, name) is not original:
                return False
        return True


def is_hooked(module: nn.Module) -> bool:
    """Whether a forward hook, this module's or a global one, would see its call."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *global_hooks())
    return any(getattr(hook, "__module__", None) not in _IDLE_HOOKS for hook in hooks)


def global_hooks() -> list[Any]:
    return [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]


def forward_is_replaced(module: nn.Module) -> bool:
    """Whether this one module has a `forward` other than its class's. A hub kernel and mixed precision do not count."""
    forward: Any = vars(module).get("forward")
    hub: Any = vars(module).get("_kernel_repo")
    if getattr(forward, "__self__", None) is not module:
        return forward is not None
    function = forward.__func__
    if "kernels-community/" in str(hub) and getattr(function, "__qualname__", "") == f"{hub.layer_name}.forward":
        return False
    while isinstance(module, GenerationMixin) and next(homes(function), None) in _MIXED_PRECISION:
        function = getattr(function, "__wrapped__", None)
    return function not in _wrappings(type(module).forward)  # accelerate's `unwrap_model` strips the decorators


def homes(function: Any) -> Iterator[str]:
    """The modules of a function's decorators, then its own. `functools.wraps` copies `__module__`, but no globals."""
    return (getattr(x, "__globals__", {}).get("__name__", type(x).__module__) for x in _wrappings(function))


def _wrappings(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _is_original(owner: Any, name: str) -> bool:
    if isinstance(owner, type):
        owner = next(x for x in owner.__mro__ if name in vars(x))
    function, home = getattr(owner, name), owner.__module__ if isinstance(owner, type) else owner.__name__
    if isinstance(function, nn.Module):  # the `kernels` package turns a function into one
        return hasattr(function, "kernel_layer_name") and type(function).__module__.startswith((home, "kernels."))
    found = list(homes(function))
    own = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
    name = getattr(function, "__qualname__", "")
    return all(x.startswith(_LIBRARIES) for x in found) and (found[-1], name) == (home, own)
