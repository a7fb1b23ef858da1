"""Warns when PEFT is about to save an adapter without the sinks that belong to it."""

import traceback
import warnings
from typing import Any

from torch import Tensor, nn

from .sinks import LOADED, UNTRAINED, with_sinks

_CHANGED = "_sinks_changed"  # on an attention module whose sinks came from an adapter, or were trained beside one


def watch(model: nn.Module) -> None:
    """Makes the model warn when an adapter is about to be saved without sinks that differ from the base model's."""
    if with_sinks(model) and _warn_of_loss not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_warn_of_loss)
        model.register_load_state_dict_pre_hook(_note_adapter)
        for layer in with_sinks(model).values() if _is_adapted(model) else ():
            _note_earlier_adapter(layer)


def _note_earlier_adapter(layer: Any) -> None:
    """PEFT keeps no record of what a file held, but torch counts the writes to a tensor, and loading is one."""
    sinks, weight = layer.sinks, _weight(layer)
    if not (sinks.is_inference() or weight.is_inference()) and sinks._version > weight._version:
        setattr(layer, _CHANGED, True)


def _note_adapter(model: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    if _runs_inside("set_peft_model_state_dict"):
        for name, layer in with_sinks(model).items():
            if (loaded := state.get(f"{prefix}{name}.sinks")) is not None:
                setattr(layer, _CHANGED, True)
                setattr(layer, LOADED, loaded.detach().to("cpu", copy=True))


def note_training(model: Any) -> None:
    """Sinks that learn in a frozen layer may be frozen again before the adapter is saved."""
    for block in model._modules.get("layers", model).children():
        layer = block._modules.get("self_attn") or block
        if (sinks := layer._parameters.get("sinks")) is None or not sinks.requires_grad:
            continue
        if not _weight(layer).requires_grad:
            setattr(layer, _CHANGED, True)


def _weight(layer: nn.Module) -> Tensor:
    """One that PEFT leaves as the base model has it."""
    sinks: Any = layer._parameters["sinks"]
    return next((x for x in layer.parameters() if x is not sinks), sinks)


def _is_adapted(model: nn.Module) -> bool:
    return any(type(x).__module__.startswith("peft.") for x in model.modules())


def _warn_of_loss(model: nn.Module, *unused: Any) -> None:
    changed = [x for x in with_sinks(model).values() if x.sinks.requires_grad or hasattr(x, _CHANGED)]
    unsaved = _is_adapted(model) and any(not hasattr(x, UNTRAINED) and x.sinks.requires_grad for x in changed)
    if (unsaved or (changed and _runs_inside("get_peft_model_state_dict"))) and not _runs_inside("load_adapter"):
        warnings.warn(
            "PEFT leaves this model's trained sinks out of its adapter. "
            "Call granite_swa_kernels.hf.train_sinks(model), and then save with model.save_pretrained.",
            stacklevel=2,
        )


def _runs_inside(function: str) -> bool:
    """PEFT goes through the model's whole state dict, and tells the model nothing else."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))
