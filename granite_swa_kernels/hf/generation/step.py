"""A decode step on buffers that stay where they are, with its length and its positions on the device."""

import operator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..attention.mask import Mask
from ..cache import InPlaceLayer, Slots
from ..compat import CACHE
from . import fused_step

# The slots that a step reserves for each sequence, and for all. When they run out, it is captured again.
ROOM, BATCH_ROOM = 1024, 8192
_slots_of = operator.attrgetter("_slots")


class _HeldLayer(InPlaceLayer):
    """The memory of a cache's layer. It has no `update`, so a forward that cannot append in place raises."""

    def __init__(self, slots: Slots, length: Tensor, is_sliding: bool) -> None:
        self._slots, self.is_sliding = slots._replace(length=length), is_sliding

    def slots(self, k: Tensor, v: Tensor) -> Slots | None:
        return self._slots if k.dtype == v.dtype == self._slots.keys.dtype else None

    def advance(self, tokens: int) -> None:
        """All layers share the length."""


def reserve(cache: Any, batch: int, dtype: torch.dtype) -> bool:
    """Whether all layers have the same tokens, in slots of that dtype with room for more."""
    room = max(1, min(ROOM, BATCH_ROOM // batch))
    slots = [layer.reserve(room, dtype) for layer in cache.layers]
    return None not in slots and len({(x.length, len(x.keys)) for x in slots}) == 1


class Step:
    """`forward` overwrites no token that its query sees. So until `commit`, the step can be made again another way."""

    def __init__(self, model: Any, inputs: dict[str, Any], fused: bool) -> None:
        self.model, self.fused, self._cache = model, fused, inputs[CACHE]
        layers = self._cache.layers
        self._slots = list(map(_slots_of, layers))
        keys, _, length = self._slots[0]
        self.room = min((x._slots.keys.shape[1] - length for x in layers if not x.is_sliding), default=2**62)

        self.token = keys.new_empty(len(keys), 1, dtype=torch.long)
        self._length = keys.new_full((), length, dtype=torch.long)
        positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
        positions = self._length.view(1, 1) if positions is None else positions[:, -1:]
        self._positions = positions.to(keys.device, copy=True, memory_format=torch.contiguous_format)
        held: list[Any] = [_HeldLayer(x._slots, self._length, x.is_sliding) for x in layers]
        self._held = Cache(layers=held)
        # The kernels show the tokens past a mask's end.
        mask = None if mask is None or mask.all() else mask.to(keys.device, torch.bool, copy=True)
        windows = {"full_attention": None, "sliding_attention": model.base_model.config.sliding_window}
        # They need no offsets: a cache that is appended to in place knows its own.
        self._masks = {kind: Mask(1, True, window, 0, 0, 0, mask, first=False) for kind, window in windows.items()}

    def fits(self, cache: Any) -> bool:
        """Whatever changes a layer, but for a new order of beams, replaces its `_slots`."""
        if cache is not self._cache or len(cache.layers) != len(self._slots):
            return False
        return all(getattr(layer, "_slots", None) is slots for layer, slots in zip(cache.layers, self._slots))  # noqa: B905

    def forward(self) -> Tensor:
        if self.fused:
            logits = fused_step.forward(self.model, self.token, self._positions, self._masks, self._held)
        else:
            inputs = {"input_ids": self.token, "attention_mask": self._masks, "position_ids": self._positions}
            logits = self.model.forward(**inputs, **{CACHE: self._held}, use_cache=True, return_dict=True).logits
        torch._foreach_add_([self._length, self._positions], 1)
        return logits

    def commit(self) -> None:
        for layer in self._cache.layers:
            layer.advance(1)
        self._slots, self.room = list(map(_slots_of, self._cache.layers)), self.room - 1
