"""Trains the sinks beside a PEFT adapter, which knows only modules and so would leave these parameters out.

They go into the adapter's file under the base model's names. PEFT loads such entries into any model, with or without
this package.
"""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from .override import Override

Model = TypeVar("Model", bound=nn.Module)
# Attributes of an attention module: its sinks before `train_sinks`, and whether an adapter has replaced them.
_UNTRAINED, _FROM_ADAPTER = "_untrained_sinks", "_sinks_from_adapter"


def train_sinks(model: Model) -> Model:
    """Makes the sinks of a PEFT model trainable, and part of each adapter that it saves. Returns the model.

    Call it before making the optimizer, and before sharding the model.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "disable_adapter"):
        raise TypeError(
            f"train_sinks needs the model from get_peft_model or PeftModel.from_pretrained, got {type(model).__name__}"
        )
    if not (layers := _with_sinks(model)):
        raise ValueError(f"train_sinks found no sinks in this {type(model).__name__}")
    # PEFT keeps adapters in float32, since in 16 bits a small update is rounded away.
    dtypes = {x.dtype for x in model.parameters() if x.requires_grad}
    for layer in layers.values():
        if not hasattr(layer, _UNTRAINED):
            layer.register_buffer(_UNTRAINED, layer.sinks.detach().clone(), persistent=False)
        if torch.float32 in dtypes:
            layer.sinks.data = layer.sinks.data.float()
        layer.sinks.requires_grad_()
    SaveWithSinks(model)
    DisableWithSinks(model)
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
        layers = [x for x in _with_sinks(model).values() if hasattr(x, _UNTRAINED) and "sinks" not in vars(x)]
        with type(model).disable_adapter(model):
            for layer in layers:
                vars(layer)["sinks"] = getattr(layer, _UNTRAINED)  # found before the parameter is
            try:
                yield
            finally:
                for layer in layers:
                    del vars(layer)["sinks"]


def watch(model: nn.Module) -> None:
    """Makes the model warn when an adapter is about to be saved without sinks that differ from the base model's."""
    if _with_sinks(model) and _warn_of_loss not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_warn_of_loss)
        model.register_load_state_dict_pre_hook(_note_adapter)


def _note_adapter(model: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    if _runs_inside("set_peft_model_state_dict"):
        for name, layer in _with_sinks(model).items():
            if f"{prefix}{name}.sinks" in state:
                setattr(layer, _FROM_ADAPTER, True)


def _warn_of_loss(model: nn.Module, *unused: Any) -> None:
    changed = [x for x in _with_sinks(model).values() if x.sinks.requires_grad or hasattr(x, _FROM_ADAPTER)]
    adapted = any(type(x).__module__.startswith("peft.") for x in model.modules())
    unsaved = adapted and any(not hasattr(x, _UNTRAINED) and x.sinks.requires_grad for x in changed)
    if unsaved or (changed and _runs_inside("get_peft_model_state_dict")):
        warnings.warn(
            "PEFT leaves this model's trained sinks out of its adapter. "
            "Call granite_swa_kernels.hf.train_sinks(model), and then save with model.save_pretrained.",
            stacklevel=2,
        )


def _runs_inside(function: str) -> bool:
    """PEFT goes through the model's whole state dict, and tells the model nothing else."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def _with_sinks(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if "sinks" in x._parameters and not _is_pefts(name)}


def _is_pefts(name: str) -> bool:
    """PEFT itself trains and saves the copies of `modules_to_save`, and keeps their originals frozen."""
    return "modules_to_save" in name or "original_module" in name


def _whole(x: Any) -> Tensor:
    """Under FSDP2 or tensor parallelism, every rank takes part in this."""
    whole: Tensor = x.full_tensor() if hasattr(x, "full_tensor") else x
    return whole.detach().to("cpu", copy=True)
