"""The sinks of one attention layer, with a copy for each adapter that has its own.

PEFT switches, freezes, saves and merges any module that an adapter names in `modules_to_save`, but it has nothing for a
bare parameter. So a module of that kind takes the parameter's place.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..mixins import Mixin, mixed


def wrap(sinks: Tensor, adapter: str, adapter_layer: Any) -> Any:
    from peft.utils import ModulesToSaveWrapper

    wrapper = mixed(ModulesToSaveWrapper, AdapterSinks)(_holding(sinks), adapter)
    wrapper.merged_adapters = adapter_layer.merged_adapters  # one list, since `merge_adapter` tells only such layers
    return wrapper


def _holding(sinks: Any) -> nn.Module:
    holder = nn.Module()
    holder._parameters["sinks"] = sinks  # `low_cpu_mem_usage` would move an assigned parameter to the meta device
    return holder


class AdapterSinks(Mixin, name="adapter_sinks"):
    """Calling it gives the sinks in force: the active adapter's if that has any, and otherwise the base model's."""

    other_param_names = ("modules_to_save",)  # they are no part of `get_base_model_state_dict`
    base_is_lost = False

    def forward(self: Any, adapter_names: list[str] | None = None) -> Any:
        active = self._holder([] if self.disable_adapters else self.merged_adapters or self.active_adapters)
        if any(self._holder([name]) is not active for name in adapter_names or ()):
            raise NotImplementedError("adapter_names= cannot switch the sinks: call set_adapter for each adapter")
        return active.sinks

    def _holder(self: Any, names: list[str]) -> Any:
        own = next((self.modules_to_save[x] for x in names if x in self.modules_to_save), None)
        if own is None and self.base_is_lost:
            raise RuntimeError(
                "this needs the base model's sinks, which PEFT overwrote with an adapter's. "
                "Call granite_swa_kernels.enable before you load the adapter, which keeps both"
            )
        return self.original_module if own is None else own

    def __getattr__(self: Any, name: str) -> Any:
        """transformers' own attention functions take this module for the tensor, as in `sinks.view(1, -1, 1)`."""
        if not name.startswith("_") and hasattr(Tensor, name):
            return getattr(self(), name)
        return nn.Module.__getattr__(self, name)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The tensor's method, which flash attention calls. A model that moves does not call it."""
        return self().to(*args, **kwargs)

    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """PEFT copies the base model's sinks for a new adapter. They get the precision of the other copies."""
        others = [] if adapter_name in self.modules_to_save else list(self.modules_to_save.values())
        if isinstance(base := self.original_module.sinks, DTensor) and adapter_name not in self.modules_to_save:
            self.modules_to_save[adapter_name] = _holding(nn.Parameter(base.detach().clone()))  # `deepcopy` fails on it
        super().update(adapter_name, *args, **kwargs)
        if others:
            self.modules_to_save[adapter_name].to(others[0].sinks.dtype)

    def set_adapter(self: Any, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        """transformers, unlike PEFT, also passes the names of adapters that have no sinks."""
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
        super().set_adapter([x for x in names if x in self.modules_to_save], inference_mode)

    def adapter_state_dict(self, adapter_name: str, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """PEFT cuts the adapter's name off the key, and so saves the sinks under the base model's name.

        It loads such an entry into any model, with or without this package. A rank that does not write has no state.
        """
        sinks = state_dict.get(f"modules_to_save.{adapter_name}.sinks")
        return {} if sinks is None else {adapter_name: sinks}

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        return {}  # `AdapterMixin` does the renaming, since a file may come before this module does

    @torch.no_grad()
    def unload_and_optionally_merge_module(self: Any, merge: bool, safe_merge: bool, adapter_names: Any) -> Any:
        merging = (self.active_adapters if adapter_names is None else adapter_names) if merge else []
        self.original_module.sinks.copy_(self._holder([*self.merged_adapters, *merging]).sinks)
        return self.original_module
