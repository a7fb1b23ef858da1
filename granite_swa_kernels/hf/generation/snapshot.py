"""Tells whether a model is still what a graph has captured, and keeps the graph's weights alive until then."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..patches import global_hooks

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_PLAIN = frozenset({type(None), bool, int, float, str, tuple})
# Of what every module has, these change a forward.
_IDLE = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}


class _SameTensor:
    """A graph reads the values anew each time, so only the address counts."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.address, self.memory = tensor, tensor.data_ptr(), tensor.untyped_storage()

    def __eq__(self, other: object) -> bool:
        return other is self.tensor and self.tensor.data_ptr() == self.address


class Snapshot:
    """Copies of the attributes of all modules and their configs, which one `==` compares."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._surroundings = modules, _surroundings()
        self._configs: dict[int, Any] = {}
        self._attributes = list(map(vars, modules))
        self._copies = list(map(self._copy_attributes, self._attributes))
        configs = [vars(x) for x in self._configs.values()]
        self._attributes += configs
        self._copies += map(self._copy, configs)
        self._classes = list(map(type, modules))

    def changed(self) -> bool:
        try:
            same = self._copies == self._attributes and self._surroundings == _surroundings()
        except (RuntimeError, ValueError):  # an array has taken a number's place
            return True
        return not same or self._classes != list(map(type, self._modules))

    def _copy_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        copy = attributes.copy()
        for name in copy.keys() - _IDLE:
            if type(copy[name]) not in _PLAIN:
                copy[name] = self._copy(copy[name])
        return copy

    def _copy(self, x: Any) -> Any:
        kind = type(x)
        if kind in _CONTAINERS:
            if isinstance(x, dict):
                return {key: self._copy(value) for key, value in x.items()} if x else {}
            return set(x) if kind is set else list(map(self._copy, x))
        if kind is Tensor or kind is nn.Parameter:
            return _SameTensor(x)
        if isinstance(x, PreTrainedConfig):
            self._configs[id(x)] = x
        return x


def _surroundings() -> tuple[Any, ...]:
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return global_hooks(), modes, torch._C._is_any_autocast_enabled()
