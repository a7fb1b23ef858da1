"""Keeps the sinks of the reference model of DPO and its like from learning.

The reference is the model without its adapter or, in TRL, a frozen copy of an adapter that was already trained.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .override import Override
from .sinks import UNTRAINED, whole_on_host, with_trained_sinks

ADAPTER = "ref"  # TRL's name for that copy
_OWN = "_reference_sinks"  # the attribute of an attention module that holds the copy's sinks


def keep_frozen(model: nn.Module) -> None:
    for override in (DisableAdapter, AddAdapter, LoadAdapter, SetAdapter, DeleteAdapter):
        override(model)


def sinks_of(layer: nn.Module) -> Any:
    """Under `ADAPTER`."""
    return getattr(layer, _OWN, getattr(layer, UNTRAINED))


class DisableAdapter(Override):
    name = "disable_adapter"

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        model = self.model
        before = {layer: vars(layer).get("sinks") for layer in with_trained_sinks(model)}
        with type(model).disable_adapter(model):
            for layer in before:
                _shadow(layer, getattr(layer, UNTRAINED))
            try:
                yield
            finally:
                for layer, sinks in before.items():
                    _shadow(layer, sinks)


class AddAdapter(Override):
    name = "add_adapter"

    def __call__(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        model = self.model
        type(model).add_adapter(model, adapter_name, *args, **kwargs)
        for layer in with_trained_sinks(model) if adapter_name == ADAPTER else ():
            _keep_a_copy(layer)


class LoadAdapter(Override):
    """PEFT writes a file's sinks into the parameter, which is the policy's."""

    name = "load_adapter"

    def __call__(self, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        layers = with_trained_sinks(model) if adapter_name == ADAPTER else []
        policy = [(layer, layer._parameters["sinks"].detach().clone()) for layer in layers]
        try:
            for layer in layers:
                layer._parameters["sinks"].data.copy_(getattr(layer, UNTRAINED))  # for a file that has none
            result = type(model).load_adapter(model, model_id, adapter_name, *args, **kwargs)
            for layer in layers:
                _keep_a_copy(layer)
        finally:
            for layer, sinks in policy:
                layer._parameters["sinks"].data.copy_(sinks)
        return result


class SetAdapter(Override):
    name = "set_adapter"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self.model
        getattr(type(model), self.name)(model, *args, **kwargs)
        for layer in with_trained_sinks(model):
            _shadow(layer, sinks_of(layer) if model.active_adapter == ADAPTER else None)


class DeleteAdapter(SetAdapter):
    name = "delete_adapter"


def _keep_a_copy(layer: Any) -> None:
    sinks = layer._parameters["sinks"]
    layer.register_buffer(_OWN, whole_on_host(sinks).to(sinks.device), persistent=False)


def _shadow(layer: nn.Module, sinks: Tensor | None) -> None:
    """Unless they are None, these sinks are found before the parameter is."""
    vars(layer).pop("sinks", None)
    if sinks is not None:
        vars(layer)["sinks"] = sinks
