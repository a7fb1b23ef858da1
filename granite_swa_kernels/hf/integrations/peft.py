"""Gives each PEFT adapter sinks of its own. The base model keeps its sinks until a merge."""

import copy
import re
import sys
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.core_model_loading import WeightRenaming

from ..mixins import Mixin, mix
from ..notices import say_once
from .sinks import wrap

Model = TypeVar("Model", bound=nn.Module)


def train_sinks(model: Model) -> Model:
    """Gives the active adapter a trainable copy of the sinks, which is saved and merged with it. Returns the model.

    Call it before making the optimizer, and before sharding the model.
    """
    holders = [x for x in model.modules() if "peft_config" in vars(x)] if isinstance(model, nn.Module) else []
    if not holders or _adapter_layer(model) is None:
        raise TypeError(
            "train_sinks needs a model with adapter layers such as LoRA's, from get_peft_model, add_adapter or "
            f"from_pretrained, got {type(model).__name__}"
        )
    base, active = holders[-1], _adapter_layer(model).active_adapters
    if not any("sinks" in x._parameters for x in base.modules()):
        raise ValueError(f"train_sinks found no sinks in this {type(model).__name__}")
    if len(active) != 1:
        raise ValueError(f"train_sinks needs one active adapter, got {active}: call set_adapter first")
    adopt_loaded(base)
    for own in _give(base, active[0], _layers(base)):
        own.requires_grad_()
    for tuner in holders[:-1]:
        mix(tuner, ConvertsSinks)
    return model


def adopt_loaded(model: Any) -> None:
    """Without `AdapterMixin`, PEFT writes a file's sinks over the base model's. The file's config says that it did."""
    configs = {} if isinstance(model, AdapterMixin) else vars(model).get("peft_config", {})
    loaded = [name for name, config in configs.items() if "sinks" in (getattr(config, "modules_to_save", None) or ())]
    if not (loaded and _adapter_layer(model) and (layers := _layers(model, Tensor))):
        return
    if len(loaded) > 1:
        raise ValueError(f"the adapters {loaded} have overwritten each other's sinks: call enable before you load them")
    _give(model, loaded[0], layers)
    for layer in layers:
        layer.sinks.base_is_lost = True


def warn_of_unmarked(model: Any) -> None:
    """After `adopt_loaded`. The files of version 0.2 do not say that they have sinks, and PEFT keeps no record."""
    if "peft" in sys.modules and _adapter_layer(model) and _layers(model, Tensor):
        say_once(
            "this model got its adapter before enable. If that came from a file with sinks, they have replaced the "
            "base model's, also under disable_adapter(), and saving drops them. Call enable before you add an adapter."
        )


class AdapterMixin(Mixin, name="adapters"):
    """For the model that holds the adapters' layers. It does nothing until an adapter has sinks."""

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Sinks under the base model's name go to the adapter whose weights they come with.

        The base model takes them only if its own weights come too.
        """
        configs = vars(self).get("peft_config", {})
        adapters = {part for key in state for part in key.split(".")[-2:] if part in configs}
        for key in [x for x in state if x.endswith(".sinks") and x.startswith(prefix) and not _is_pefts(x)]:
            path = key.removesuffix(".sinks")
            for layer in _layers(self.get_submodule(path.removeprefix(prefix))) if configs else ():
                weight = re.compile(re.escape(path) + r"\.\w+(\.base_layer|\.original_module)?\.weight")
                for_base = not adapters or any(map(weight.fullmatch, state))
                if for_base and isinstance(layer.sinks, Tensor):
                    continue
                sinks = state.pop(key)
                for adapter in adapters & set(layer.sinks.modules_to_save) if for_base else adapters:
                    (own,) = _give(self, adapter, [layer])
                    state[f"{key}.modules_to_save.{adapter}.sinks"] = _like(own, sinks)
                if for_base:
                    state[f"{key}.original_module.sinks"] = sinks
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def load_adapter(self: Any, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers assigns a file's tensors by their names, so stand-ins receive its sinks."""
        before = {layer: layer.sinks for layer in _layers(self)}
        stand_ins = {layer: nn.Buffer(sinks.detach().float()) for layer, sinks in before.items()}
        try:
            for layer, sinks in stand_ins.items():
                _replace(layer, sinks)
            result = super().load_adapter(peft_model_id, adapter_name, *args, **kwargs)
            loaded = {layer: layer.sinks for layer in before if layer.sinks is not stand_ins[layer]}
        finally:
            for layer, sinks in before.items():
                _replace(layer, sinks)
        for layer in _layers(self, Tensor):
            layer.sinks.requires_grad_(False)  # PEFT has frozen the stand-in
        adapter = adapter_name or "default"
        for own, sinks in zip(_give(self, adapter, list(loaded)), loaded.values(), strict=True):
            own.detach().copy_(sinks.detach())
        for layer in _layers(self, nn.Module):
            layer.sinks.set_adapter(self.active_adapters(), self.peft_config[adapter].inference_mode)
        return result

    def enable_adapters(self: Any) -> None:
        """transformers leaves out the `modules_to_save` that its `disable_adapters` has switched off."""
        super().enable_adapters()
        for layer in _layers(self, nn.Module):
            layer.sinks.enable_adapters(True)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "peft_config" in vars(self) and any(x.sinks.requires_grad for x in _layers(self, Tensor)):
            warnings.warn(
                "PEFT leaves sinks that were unfrozen by hand out of its adapter. "
                "Call granite_swa_kernels.hf.train_sinks(model) before you save it.",
                stacklevel=2,
            )
        return super().state_dict(*args, **kwargs)

    def __delattr__(self: Any, name: str) -> None:
        """Deleting the config is PEFT's last step in removing all adapters. The sinks become parameters again."""
        super().__delattr__(name)
        for layer in _layers(self, nn.Module) if name == "peft_config" else ():
            if not getattr(layer.sinks, "base_is_lost", False):
                _replace(layer, getattr(layer.sinks, "original_module", layer.sinks).sinks)


class ConvertsSinks(Mixin, name="converts_sinks"):
    """For PEFT's `LoraModel`, which keeps only LoRA's two matrices when it converts PiSSA and its like to LoRA."""

    def subtract_mutated_init(self, output_state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        sinks = {key: x for key, x in output_state_dict.items() if key.endswith(".sinks")}
        return super().subtract_mutated_init(output_state_dict, *args, **kwargs) | sinks


def upgrade(model: Any) -> None:
    """For a PEFT model that was pickled by version 0.2, whose adapters shared the parameter."""
    for layer in _layers(model) if _adapter_layer(model) else ():
        vars(layer).pop("sinks", None)
        trained, base = layer.sinks, layer._buffers.pop("_untrained_sinks")
        reference = layer._buffers.pop("_reference_sinks", base)
        layer.sinks = nn.Parameter(base)
        for adapter in model.peft_config:
            (own,) = _give(model.get_base_model(), adapter, [layer])
            own.detach().copy_((reference if adapter == "ref" else trained).detach())
    mix(model.base_model, ConvertsSinks)


def _give(model: Any, adapter: str, layers: list[Any]) -> list[Any]:
    """The adapter's sinks in these layers. Where it has none yet, it gets a copy of the base model's."""
    if any(getattr(getattr(layer, "_hf_hook", None), "offload", False) for layer in layers):
        raise NotImplementedError("an adapter cannot have sinks in a layer that device_map has offloaded")
    for layer in layers:
        if isinstance(layer.sinks, Tensor):
            _replace(layer, wrap(layer.sinks, adapter, _adapter_layer(model)).train(layer.training))
        elif adapter in layer.sinks.modules_to_save:
            continue
        else:
            layer.sinks.update(adapter)
        _announce(model, adapter)
        weight = next(x for name, x in model.named_parameters() if adapter in name.split(".") and "sinks" not in name)
        own, active = layer.sinks.modules_to_save[adapter], _adapter_layer(model).active_adapters
        if adapter in active or len(layer.sinks.modules_to_save) == 1:
            layer.sinks.set_adapter(active)
        # PEFT keeps an adapter in float32, since in 16 bits a small update is rounded away.
        own.to(torch.promote_types(own.sinks.dtype, weight.dtype)).requires_grad_(weight.requires_grad)
    return [layer.sinks.modules_to_save[adapter].sinks for layer in layers]


def _announce(model: Any, adapter: str) -> None:
    """An adapter that is added with this config, such as TRL's reference, then gets sinks of its own from PEFT."""
    mix(model, AdapterMixin)
    config = model.peft_config[adapter]
    if "sinks" not in (names := config.modules_to_save or []):
        config = model.peft_config[adapter] = copy.copy(config)  # the caller may use it for other adapters
        config.modules_to_save = [*names, "sinks"]
    # TRL sends each weight to vLLM under the name that the model's conversions give it.
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is not None and not any(x.target_patterns == ["sinks.sinks"] for x in conversions):
        conversions.append(WeightRenaming("sinks", "sinks.sinks"))


def _layers(model: nn.Module, kind: Any = (Tensor, nn.Module)) -> list[Any]:
    """The attention layers whose sinks are of this kind. They are a module once an adapter has its own."""
    own = (x for name, x in model.named_modules() if not (_is_pefts(name) or name.endswith("sinks")))
    return [x for x in own if isinstance(x._parameters.get("sinks", x._modules.get("sinks")), kind)]


def _is_pefts(name: str) -> bool:
    """PEFT itself trains and saves the sinks of a whole layer in `modules_to_save`."""
    return "modules_to_save" in name or "original_module" in name


def _adapter_layer(model: nn.Module) -> Any:
    """Any one. Prompt learning has none, and would not switch `modules_to_save` off."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    return next((x for x in model.modules() if isinstance(x, BaseTunerLayer)), None)


def _replace(layer: nn.Module, sinks: Any) -> None:
    """The sinks stay the layer's first parameter, since a saved optimizer knows the parameters by their order."""
    del layer.sinks
    layer.sinks = sinks
    for name in [x for x in layer._modules if x != "sinks"]:
        layer._modules[name] = layer._modules.pop(name)


def _like(own: Tensor, sinks: Tensor) -> Tensor:
    if isinstance(own, DTensor) and not isinstance(sinks, DTensor):
        sinks = distribute_tensor(sinks, own.device_mesh, own.placements, src_data_rank=None)
    return sinks.to(own.dtype) if own.is_meta else sinks.to(own)
