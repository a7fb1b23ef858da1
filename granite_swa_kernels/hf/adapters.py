"""Trains the sinks beside a PEFT adapter, which knows only modules and so would leave these parameters out.

They go into the adapter's file under the base model's names. PEFT loads such entries into any model, with or without
this package.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from .override import Override

Model = TypeVar("Model", bound=nn.Module)
# Attributes of an attention module: its sinks before `train_sinks`, and when the reference was added.
UNTRAINED, _OF_REFERENCE = "_untrained_sinks", "_reference_sinks"
_REFERENCE = "ref"  # TRL's name for the frozen copy that it makes of an adapter which is already trained


def train_sinks(model: Model) -> Model:
    """Makes the sinks of a PEFT model trainable, and part of each adapter that it saves. Returns the model.

    Call it before making the optimizer, and before sharding the model.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "disable_adapter"):
        raise TypeError(
            f"train_sinks needs the model from get_peft_model or PeftModel.from_pretrained, got {type(model).__name__}"
        )
    if not any("sinks" in x._parameters for x in model.modules()):
        raise ValueError(f"train_sinks found no sinks in this {type(model).__name__}")
    # PEFT keeps adapters in float32, since in 16 bits a small update is rounded away.
    dtypes = {x.dtype for x in model.parameters() if x.requires_grad}
    for layer in with_sinks(model).values():
        if not hasattr(layer, UNTRAINED):
            layer.register_buffer(UNTRAINED, layer.sinks.detach().clone(), persistent=False)
        if torch.float32 in dtypes:
            layer.sinks.data = layer.sinks.data.float()
        layer.sinks.requires_grad_()
    for override in (SaveWithSinks, DisableWithSinks, AddWithSinks, SetWithSinks):
        override(model)
    return model


class SaveWithSinks(Override):
    name = "save_pretrained"

    def __call__(
        self,
        save_directory: str,
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        save_embedding_layers: str | bool = "auto",
        is_main_process: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        model = self.model
        state = kwargs["state_dict"] = kwargs.get("state_dict") or model.state_dict()
        options = safe_serialization, selected_adapters, save_embedding_layers, is_main_process
        type(model).save_pretrained(model, save_directory, *options, *args, **kwargs)
        sinks = {name: _whole(x) for name, x in state.items() if name.endswith(".sinks") and not _is_pefts(name)}
        for adapter in (selected_adapters or model.peft_config) if is_main_process else ():
            folder = Path(save_directory, "" if adapter == "default" else adapter)
            if safe_serialization:
                path = folder / "adapter_model.safetensors"
                saved = safetensors.torch.load(path.read_bytes())
                safetensors.torch.save_file(saved | sinks, path, metadata={"format": "pt"})
            else:
                path = folder / "adapter_model.bin"
                torch.save(torch.load(path, weights_only=True) | sinks, path)


class DisableWithSinks(Override):
    """Without its adapter, the model is the reference of DPO and its like. That must not learn."""

    name = "disable_adapter"

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        model = self.model
        before = {layer: vars(layer).get("sinks") for layer in _trained(model)}
        with type(model).disable_adapter(model):
            for layer in before:
                _shadow(layer, getattr(layer, UNTRAINED))
            try:
                yield
            finally:
                for layer, sinks in before.items():
                    _shadow(layer, sinks)


class AddWithSinks(Override):
    name = "add_adapter"

    def __call__(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        model = self.model
        type(model).add_adapter(model, adapter_name, *args, **kwargs)
        for layer in _trained(model) if adapter_name == _REFERENCE else ():
            layer.register_buffer(_OF_REFERENCE, _whole(layer.sinks).to(layer.sinks.device), persistent=False)


class SetWithSinks(Override):
    """The reference must not learn when it is an adapter either."""

    name = "set_adapter"

    def __call__(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        model = self.model
        type(model).set_adapter(model, adapter_name, *args, **kwargs)
        for layer in _trained(model):
            frozen = getattr(layer, _OF_REFERENCE, getattr(layer, UNTRAINED))
            _shadow(layer, frozen if adapter_name == _REFERENCE else None)


def _shadow(layer: nn.Module, sinks: Tensor | None) -> None:
    """Unless they are None, these sinks are found before the parameter is."""
    vars(layer).pop("sinks", None)
    if sinks is not None:
        vars(layer)["sinks"] = sinks


def with_sinks(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if "sinks" in x._parameters and not _is_pefts(name)}


def _trained(model: nn.Module) -> list[Any]:
    return [x for x in with_sinks(model).values() if hasattr(x, UNTRAINED)]


def _is_pefts(name: str) -> bool:
    """PEFT itself trains and saves the copies of `modules_to_save`, and keeps their originals frozen."""
    return "modules_to_save" in name or "original_module" in name


def _whole(x: Any) -> Tensor:
    """Under FSDP2 or tensor parallelism, every rank takes part in this."""
    whole: Tensor = x.full_tensor() if hasattr(x, "full_tensor") else x
    return whole.detach().to("cpu", copy=True)
