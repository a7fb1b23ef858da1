"""Trains the sinks beside a PEFT adapter, which knows only modules and so would leave these parameters out.

They go into the adapter's file under the base model's names. PEFT loads such entries into any model, with or without
this package.
"""

from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from . import reference
from .override import Override
from .sinks import LOADED, UNTRAINED, is_pefts, whole_on_host, with_sinks, with_trained_sinks

Model = TypeVar("Model", bound=nn.Module)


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
            layer.sinks.data = _widened(layer)
        layer.sinks.requires_grad_()
    SaveWithSinks(model)
    reference.keep_frozen(model)
    return model


def _widened(layer: Any) -> torch.Tensor:
    """With the bits that loading an adapter rounded away, unless the sinks have changed since."""
    sinks, loaded = layer.sinks.data, vars(layer).pop(LOADED, None)
    unchanged = loaded is not None and torch.equal(loaded.to(sinks), sinks)
    return (loaded if unchanged else sinks).to(sinks.device, torch.float32)  # type: ignore[no-any-return]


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
        own = {name: whole_on_host(x) for name, x in state.items() if name.endswith(".sinks") and not is_pefts(name)}
        for adapter in (selected_adapters or model.peft_config) if is_main_process else ():
            folder = Path(save_directory, "" if adapter == "default" else adapter)
            frozen = (whole_on_host(reference.sinks_of(layer)) for layer in with_trained_sinks(model))
            sinks = dict(zip(own, frozen, strict=True)) if adapter == reference.ADAPTER else own
            if safe_serialization:
                path = folder / "adapter_model.safetensors"
                saved = safetensors.torch.load(path.read_bytes())
                safetensors.torch.save_file(saved | sinks, path, metadata={"format": "pt"})
            else:
                path = folder / "adapter_model.bin"
                torch.save(torch.load(path, weights_only=True) | sinks, path)
